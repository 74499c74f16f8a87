//! Boots a kernel with no container around it, and shows its console:
//! `boot KERNEL INITRAMFS SHARE VCPUS [PARAMETER]...`. The share's tag is `share`.

use std::error::Error;
use std::fs::File;
use std::os::fd::AsFd;
use std::{env, io};

use runxc_vmm::{
    Boot, Config, ExitReason, InitramfsPart, Machine, Share, Vsock, check_kvm, open_kvm,
};

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = env::args().skip(1).collect();
    let [kernel, initramfs, share, vcpus, parameters @ ..] = &args[..] else {
        return Err("usage: boot KERNEL INITRAMFS SHARE VCPUS [PARAMETER]...".into());
    };
    let kvm = open_kvm()?;
    check_kvm(&kvm)?;
    let machine = Machine::new(Config {
        kvm,
        boot: Some(Boot {
            kernel: File::open(kernel)?,
            initramfs: vec![InitramfsPart::file(File::open(initramfs)?)?],
            command_line: parameters.join(" "),
            cpu: Default::default(),
        }),
        vcpus: vcpus.parse()?,
        memory: 256 << 20,
        paging: Default::default(),
        page_map: None,
        share: Some(Share {
            tag: "share".into(),
            root: share.into(),
            proc_self_fd: File::open("/proc/self/fd")?,
        }),
        vsock: Vsock::default(),
        debug_log: Some(io::stdout().as_fd().try_clone_to_owned()?.into()),
    })?;
    match machine.start()?.wait().reason {
        ExitReason::Reset => Ok(()),
        reason => Err(reason.to_string().into()),
    }
}
