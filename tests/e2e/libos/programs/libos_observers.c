/* Filters, tracers and core dumps see the program as it was built. */
#include "cases.h"
#include "site.h"

#include <elf.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/procfs.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

SITE(call, "cmp $-4096, %rax; ret");

static const unsigned char original[] = { 0x0f, 0x05, 0x48, 0x3d, 0x00 };

HANDLER(answer_77)
{
	CHECK(info->si_call_addr == call_site + 2 && info->si_syscall == SYS_getuid);
	REGISTER(RAX) = 77;
}

static void own_seccomp_filter(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, instruction_pointer)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (uintptr_t)call_site + 2, 0, 5),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getgid, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EDOM),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getuid, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { sizeof(rules) / sizeof(rules[0]), rules };

	handle(SIGSYS, answer_77, 0);
	CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
	HEAT(call);
	CHECK(call(0, 0, 0, SYS_getgid) == -EDOM);
	CHECK(call(0, 0, 0, SYS_getuid) == 77);
}

static void syscall_user_dispatch(void)
{
	static volatile char selector;

	HEAT(call);
	handle(SIGSYS, answer_77, 0);
	/* All but this site may make calls. */
	CHECK(!prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, call_site + 3,
		     1UL << 47, &selector));
	selector = SYSCALL_DISPATCH_FILTER_BLOCK;
	CHECK(call(0, 0, 0, SYS_getuid) == 77);
	selector = SYSCALL_DISPATCH_FILTER_ALLOW;
}

static struct user_regs_struct next_stop(int request, pid_t child)
{
	struct user_regs_struct registers;

	CHECK(!ptrace(request, child, 0, 0) && WIFSTOPPED(status_of(child)));
	CHECK(!ptrace(PTRACE_GETREGS, child, 0, &registers));
	CHECK(registers.cs == 0x33 && registers.ss == 0x2b);
	return registers;
}

static void tracer_attaches_to_a_patched_process(void)
{
	struct user_regs_struct registers;
	pid_t child;
	int ready[2];
	long word;

	CHECK(!pipe(ready));
	child = fork();
	if (!child) {
		HEAT(call);
		CHECK(write(ready[1], "", 1) == 1);
		while (call(0, 0, 0, SYS_getppid) != 4242)
			;
		_exit(0);
	}
	CHECK(!close(ready[1]) && read(ready[0], &word, 1) == 1);
	usleep(20000);
	CHECK(!ptrace(PTRACE_SEIZE, child, 0, 0));
	next_stop(PTRACE_INTERRUPT, child);
	word = ptrace(PTRACE_PEEKTEXT, child, call_site, 0);
	CHECK(!memcmp(&word, original, sizeof(original)));

	do
		registers = next_stop(PTRACE_SYSCALL, child);
	while (registers.orig_rax != SYS_getppid || (long)registers.rax == -ENOSYS);
	CHECK(registers.rip == (uintptr_t)call_site + 2 && (pid_t)registers.rax == getpid());
	registers = next_stop(PTRACE_SINGLESTEP, child);
	CHECK(registers.rip == (uintptr_t)call_site + 8);

	registers.rax = 4242;
	CHECK(!ptrace(PTRACE_SETREGS, child, 0, &registers) && !ptrace(PTRACE_DETACH, child, 0, 0));
	CHECK(status_of(child) == 0);
}

static void watchpoint_fires(void)
{
	const long enabled_on_write = 0x10001;
	static volatile char watched;
	pid_t child = fork();

	if (!child) {
		ptrace(PTRACE_TRACEME, 0, 0, 0);
		raise(SIGSTOP);
		watched = 1;
		_exit(0);
	}
	CHECK(WIFSTOPPED(status_of(child)));
	CHECK(!ptrace(PTRACE_POKEUSER, child, offsetof(struct user, u_debugreg[0]), &watched));
	CHECK(!ptrace(PTRACE_POKEUSER, child, offsetof(struct user, u_debugreg[7]), enabled_on_write));
	next_stop(PTRACE_CONT, child);
	CHECK((ptrace(PTRACE_PEEKDATA, child, &watched, 0) & 0xff) == 1);
	CHECK(!ptrace(PTRACE_DETACH, child, 0, 0) && status_of(child) == 0);
}

static void readers_of_memory_see_the_original(void)
{
	unsigned char bytes[sizeof(original)];
	struct iovec to = { bytes, sizeof(bytes) }, from = { call_site, sizeof(bytes) };
	int memory = open("/proc/self/mem", O_RDONLY);

	HEAT(call);
	CHECK(pread(memory, bytes, sizeof(bytes), (off_t)call_site) == sizeof(bytes));
	CHECK(!memcmp(bytes, original, sizeof(bytes)));
	close(memory);
	HEAT(call);
	CHECK(process_vm_readv(getpid(), &to, 1, &from, 1, 0) == sizeof(bytes));
	CHECK(!memcmp(bytes, original, sizeof(bytes)));
}

static void dump_core(void)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };

	CHECK(!setrlimit(RLIMIT_CORE, &limit));
	HEAT(call);
	call(getpid(), SIGABRT, 0, SYS_kill);
}

static void core_dump_shows_the_original(void)
{
	const size_t first_note_header = sizeof(Elf64_Nhdr) + 8;
	struct user_regs_struct *registers;
	Elf64_Phdr *segments;
	char *core;
	int file;

	CHECK(!chdir("/tmp") && WCOREDUMP(status_after(dump_core)));
	file = open("core", O_RDONLY);
	CHECK(file >= 0 && !unlink("core"));
	core = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
	CHECK(core != MAP_FAILED);
	close(file);

	segments = (void *)(core + ((Elf64_Ehdr *)core)->e_phoff);
	registers = (void *)((prstatus_t *)(core + segments->p_offset + first_note_header))->pr_reg;
	CHECK(registers->rip == (uintptr_t)call_site + 2 && registers->cs == 0x33);
	for (int i = 1; i < ((Elf64_Ehdr *)core)->e_phnum; i++) {
		size_t at = (uintptr_t)call_site - segments[i].p_vaddr;

		if (at < segments[i].p_filesz)
			CHECK(!memcmp(core + segments[i].p_offset + at, original, sizeof(original)));
	}
}

MAIN(CASE(own_seccomp_filter), CASE(syscall_user_dispatch),
     CASE(tracer_attaches_to_a_patched_process), CASE(watchpoint_fires),
     CASE(readers_of_memory_see_the_original), CASE(core_dump_shows_the_original))
