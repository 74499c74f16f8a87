//! The allowlists. docs/security.md gives their sizes.

use libc::*;

use super::{Condition, Rule, allow, allow_if, allow_masked};

const KVM_RUN: u64 = 0xae80;
const KVM_GET_REGS: u64 = 0x8090_ae81;
const KVM_GET_VCPU_EVENTS: u64 = 0x8040_ae9f;
const KVM_SET_VCPU_EVENTS: u64 = 0x4040_aea0;
const KVM_GET_SREGS: u64 = 0x8138_ae83;
const KVM_GET_MSRS: u64 = 0xc008_ae88;
const KVM_GET_LAPIC: u64 = 0x8400_ae8e;
const KVM_GET_MP_STATE: u64 = 0x8004_ae98;
const KVM_GET_DEBUGREGS: u64 = 0x8080_aea1;
const KVM_GET_XSAVE: u64 = 0x9000_aea4;
const KVM_GET_XCRS: u64 = 0x8188_aea6;
const KVM_GET_IRQCHIP: u64 = 0xc208_ae62;
const KVM_IRQ_LINE: u64 = 0x4008_ae61;
const KVM_IOEVENTFD: u64 = 0x4040_ae79;
const KVM_GET_CLOCK: u64 = 0x8030_ae7c;
const KVM_GET_DIRTY_LOG: u64 = 0x4010_ae42;
const KVM_SET_USER_MEMORY_REGION: u64 = 0x4020_ae46;
pub const FS_IOC_FIEMAP: Ioctl = 0xc020_660b;

/// What any thread needs: memory that is never executable, locks, writing to
/// and closing what it has, and ending.
pub const COMMON: &[Rule] = &[
    allow(SYS_brk),
    allow_masked(SYS_mmap, 2, PROT_EXEC as u32, 0),
    allow_masked(SYS_mprotect, 2, PROT_EXEC as u32, 0),
    allow(SYS_mremap),
    allow(SYS_munmap),
    allow_if(SYS_madvise, 2, MADV_DONTNEED as u64),
    allow(SYS_futex),
    allow(SYS_sched_yield),
    allow(SYS_clock_gettime),
    allow(SYS_write),
    allow(SYS_close),
    // With debug assertions, the standard library checks a descriptor it closes.
    allow_if(SYS_fcntl, 1, F_GETFD as u64),
    allow(SYS_getpid),
    allow(SYS_gettid),
    Rule {
        call: SYS_tgkill,
        condition: Condition::FirstIsThisProcess,
    },
    allow(SYS_rt_sigprocmask),
    allow(SYS_rt_sigreturn),
    allow(SYS_restart_syscall),
    allow(SYS_sigaltstack),
    allow(SYS_exit),
    allow(SYS_exit_group),
];

/// What starting a thread and confining it takes, beyond [`COMMON`].
pub const SPAWNING: &[i64] = &[
    SYS_clone,
    SYS_clone3,
    SYS_madvise,
    SYS_prctl,
    SYS_rseq,
    SYS_sched_getaffinity,
    SYS_seccomp,
    SYS_set_robust_list,
    SYS_unshare,
];

/// What the methods of [`Vm`](crate::Vm) need, beyond [`COMMON`].
pub const CONTROL: &[Rule] = &[
    allow_if(SYS_socketpair, 0, AF_UNIX as u64),
    allow(SYS_epoll_ctl),
    allow_if(SYS_ioctl, 1, FIONBIO),
    allow_if(SYS_ioctl, 1, TUNSETVNETHDRSZ),
    allow_if(SYS_ioctl, 1, TUNSETOFFLOAD),
    allow_if(SYS_ioctl, 1, TUNSETQUEUE),
    allow_if(SYS_ioctl, 1, KVM_IOEVENTFD),
    // Exports
    allow(SYS_pread64),
    allow_if(SYS_flock, 1, (LOCK_UN | LOCK_NB) as u64),
    allow_if(SYS_ioctl, 1, KVM_GET_REGS),
    allow_if(SYS_ioctl, 1, KVM_GET_VCPU_EVENTS),
    allow_if(SYS_ioctl, 1, KVM_GET_SREGS),
    allow_if(SYS_ioctl, 1, KVM_GET_MSRS),
    allow_if(SYS_ioctl, 1, KVM_GET_LAPIC),
    allow_if(SYS_ioctl, 1, KVM_GET_MP_STATE),
    allow_if(SYS_ioctl, 1, KVM_GET_DEBUGREGS),
    allow_if(SYS_ioctl, 1, KVM_GET_XSAVE),
    allow_if(SYS_ioctl, 1, KVM_GET_XCRS),
    allow_if(SYS_ioctl, 1, KVM_GET_IRQCHIP),
    allow_if(SYS_ioctl, 1, KVM_GET_CLOCK),
    allow_if(SYS_ioctl, 1, KVM_GET_DIRTY_LOG),
    allow_if(SYS_ioctl, 1, KVM_SET_USER_MEMORY_REGION),
];

const VCPU: &[Rule] = &[
    allow_if(SYS_ioctl, 1, KVM_RUN),
    allow_if(SYS_ioctl, 1, KVM_GET_REGS),
    allow_if(SYS_ioctl, 1, KVM_GET_VCPU_EVENTS),
    // A fault in the DAX window.
    allow_if(SYS_ioctl, 1, KVM_SET_VCPU_EVENTS),
    // Taking a kick.
    allow(SYS_rt_sigtimedwait),
    // The ports that give KVM's counts.
    allow(SYS_pread64),
    // The discard port.
    allow_if(SYS_madvise, 2, MADV_REMOVE as u64),
];

/// The lock port, which also reads the file server's inotify events.
const LOCKS: &[Rule] = &[
    allow_masked(SYS_flock, 1, LOCK_NB as u32, LOCK_NB as u64),
    allow_if(SYS_fcntl, 1, F_OFD_SETLK as u64),
    allow(SYS_read),
];

/// vsock, net, rng and balloon.
const DEVICES: &[Rule] = &[
    allow(SYS_epoll_wait),
    allow_if(SYS_ioctl, 1, KVM_IRQ_LINE),
    allow(SYS_epoll_ctl),
    allow(SYS_read),
    allow(SYS_readv),
    allow(SYS_writev),
    allow(SYS_accept4),
    allow(SYS_shutdown),
    allow(SYS_getrandom),
    allow_if(SYS_sched_setscheduler, 1, SCHED_OTHER as u64),
    allow_if(SYS_sched_setscheduler, 1, SCHED_BATCH as u64),
    allow_if(SYS_ioctl, 1, FIONBIO),
    allow_if(SYS_ioctl, 1, TUNSETOFFLOAD),
    allow_if(SYS_ioctl, 1, TUNSETQUEUE),
];

const DISKS: &[Rule] = &[
    allow(SYS_epoll_wait),
    allow_if(SYS_ioctl, 1, KVM_IRQ_LINE),
    allow(SYS_preadv2),
    allow(SYS_pwritev2),
    allow(SYS_fdatasync),
];

/// What only the file threads do.
const FILES: &[Rule] = &[
    allow(SYS_epoll_wait),
    allow_if(SYS_ioctl, 1, KVM_IRQ_LINE),
    // Applying the queue of writes in time
    allow(SYS_timerfd_settime),
    // Requests that may take long, or that carry data
    allow(SYS_dup),
    allow(SYS_fallocate),
    allow(SYS_copy_file_range),
    allow(SYS_fsync),
    allow(SYS_fdatasync),
    allow(SYS_syncfs),
    allow(SYS_removexattr),
    allow_if(SYS_ioctl, 1, FICLONERANGE),
    allow_if(SYS_ioctl, 1, FS_IOC_GETFLAGS),
    allow_if(SYS_ioctl, 1, FS_IOC_SETFLAGS),
    allow_if(SYS_ioctl, 1, FS_IOC_FIEMAP),
    // The high part of the DAX window
    allow_if(SYS_ioctl, 1, KVM_SET_USER_MEMORY_REGION),
];

/// The requests that the request port takes too, and the queue of writes.
const SHORT_REQUESTS: &[Rule] = &[
    // Finding and opening
    allow(SYS_openat),
    allow(SYS_statx),
    allow(SYS_fstatfs),
    allow(SYS_getdents64),
    allow(SYS_readlinkat),
    allow(SYS_fchdir),
    // Contents, and the mount table
    allow(SYS_preadv2),
    allow(SYS_pwritev2),
    allow_if(SYS_fcntl, 1, F_GETFL as u64),
    allow_if(SYS_fcntl, 1, F_SETFL as u64),
    allow(SYS_lseek),
    allow(SYS_ftruncate),
    allow_if(SYS_fcntl, 1, F_OFD_GETLK as u64),
    // Hearing of changes
    allow(SYS_inotify_add_watch),
    allow(SYS_inotify_rm_watch),
    allow(SYS_epoll_ctl),
    // Names. Never a device node, nor a whiteout, which is one.
    allow(SYS_mkdirat),
    allow_masked(SYS_mknodat, 2, S_IFMT, S_IFREG as u64),
    allow_masked(SYS_mknodat, 2, S_IFMT, S_IFIFO as u64),
    allow_masked(SYS_mknodat, 2, S_IFMT, S_IFSOCK as u64),
    allow(SYS_symlinkat),
    allow(SYS_linkat),
    allow(SYS_unlinkat),
    allow_masked(SYS_renameat2, 4, RENAME_WHITEOUT, 0),
    // Attributes
    allow(SYS_fchmod),
    allow(SYS_fchmodat),
    allow(SYS_fchown),
    allow(SYS_fchownat),
    allow(SYS_utimensat),
    allow(SYS_getxattr),
    allow(SYS_fgetxattr),
    allow(SYS_lgetxattr),
    allow(SYS_setxattr),
    allow(SYS_listxattr),
    allow(SYS_flistxattr),
    // Creating a file as the guest's user
    allow(SYS_umask),
    allow(SYS_setresuid),
    allow(SYS_setresgid),
    allow(SYS_setgroups),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Vcpu,
    /// In a VM that has the request port.
    VcpuWithFiles,
    Devices,
    Files,
    Disks,
}

impl Kind {
    pub fn allowlist(self) -> Vec<Rule> {
        match self {
            Self::Vcpu => [VCPU, LOCKS, COMMON].concat(),
            Self::VcpuWithFiles => [VCPU, LOCKS, SHORT_REQUESTS, COMMON].concat(),
            Self::Devices => [DEVICES, COMMON].concat(),
            Self::Files => [FILES, LOCKS, SHORT_REQUESTS, COMMON].concat(),
            Self::Disks => [DISKS, COMMON].concat(),
        }
    }
}
