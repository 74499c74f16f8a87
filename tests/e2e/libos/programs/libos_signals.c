/* Signals, restarts and registers at a system call, patched or not. */
#include "cases.h"
#include "own_address.h"
#include "site.h"

#include <sys/rseq.h>

SITE(call, "cmp $-4096, %rax; ret");

static volatile int done;
static volatile greg_t seen_ip, seen_cx, seen_ax;
static int pipe_ends[2];

HANDLER(record_and_feed)
{
	seen_ip = REGISTER(RIP);
	seen_cx = REGISTER(RCX);
	seen_ax = REGISTER(RAX);
	if (++signals == 3)
		CHECK(write(pipe_ends[1], "x", 1) == 1);
}

static void interrupted_call_shows_its_own_address(void)
{
	HEAT(call);
	handle(SIGUSR1, record_and_feed, 0);
	CHECK(call(getpid(), SIGUSR1, 0, SYS_kill) == 0);
	CHECK(seen_ip == (greg_t)call_site + 2 && seen_cx == seen_ip && seen_ax == 0);
}

static void read_restarts(void)
{
	char byte = 0;

	HEAT(call);
	CHECK(!pipe(pipe_ends));
	handle(SIGALRM, record_and_feed, SA_RESTART);
	alarm_every(20000);
	CHECK(call(pipe_ends[0], (long)&byte, 1, SYS_read) == 1 && byte == 'x');

	handle(SIGALRM, record_and_feed, 0);
	CHECK(call(pipe_ends[0], (long)&byte, 1, SYS_read) == -EINTR);
	CHECK(is_patched(call_site) == patching());
}

/* If a stop made the sleep start over, rather than go through restart_syscall, it would not end. */
static void sleep_keeps_its_deadline_across_stops(void)
{
	struct timespec duration = { 0, 500000000 };
	int status, stops = 0;
	pid_t child;

	child = fork();
	if (!child) {
		HEAT(call);
		_exit(call((long)&duration, 0, 0, SYS_nanosleep) != 0);
	}
	for (;; stops++) {
		CHECK(stops < 100);
		usleep(50000);
		kill(child, SIGSTOP);
		CHECK(waitpid(child, &status, WUNTRACED) == child);
		if (!WIFSTOPPED(status))
			break;
		kill(child, SIGCONT);
	}
	CHECK(status == 0);
}

/* Returns 0 if a getppid call with these flags changed RAX, RCX and R11 only, as SYSCALL does. */
long damage_by_call(long flags);
extern unsigned char damage_site[];
__asm__(".text\n.balign 256\ndamage_by_call:\n"
	"	.irp r, rbx, rbp, r12, r13, r14, r15; push %\\r; .endr\n"
	"	push %rdi; popf; pushf\n"
	"	n = 1\n"
	"	.irp r, rbx, rbp, rdx, rsi, rdi, r8, r9, r10, r12, r13, r14, r15\n"
	"	mov $n, %\\r; n = n + 1; .endr\n"
	"	mov $110, %eax\n"
	"damage_site: syscall\n"
	"1:	mov %rax, %rax; pushf; pop %rax; cld\n"
	"	xor (%rsp), %rax; xor (%rsp), %r11; or %r11, %rax\n"
	"	lea 1b(%rip), %r11; xor %r11, %rcx; or %rcx, %rax\n"
	"	n = 1\n"
	"	.irp r, rbx, rbp, rdx, rsi, rdi, r8, r9, r10, r12, r13, r14, r15\n"
	"	xor $n, %\\r; or %\\r, %rax; n = n + 1; .endr\n"
	"	pop %rdi\n"
	"	.irp r, r15, r14, r13, r12, rbp, rbx; pop %\\r; .endr\n"
	"	ret\n");

static void registers_and_flags_survive(void)
{
	const long interrupts = 0x200, arithmetic_and_direction = 0xcd5;

	handle(SIGALRM, check_address, 0);
	alarm_every(2000);
	for (long i = 0; i < HOT || signals < 100; i++)
		CHECK(!damage_by_call(interrupts | (i * 0x9e37 & arithmetic_and_direction)));
	CHECK(is_patched(damage_site) == patching());
}

HANDLER(record_step)
{
	greg_t ip = REGISTER(RIP);

	check_address(signal, info, context);
	if (ip == (greg_t)call_site + 8)
		seen_ip = ip;
}

static void single_stepping_sees_the_programs_instructions(void)
{
	long parent = getppid(), result;

	HEAT(call);
	handle(SIGTRAP, record_step, 0);
	__asm__ volatile("sub $128, %%rsp; mov $110, %%ecx; pushf; orw $0x100, (%%rsp); popf\n"
			 "call call; pushf; andw $~0x100, (%%rsp); popf; add $128, %%rsp"
			 : "=a"(result) : : "rcx", "r11", "cc", "memory");
	CHECK(result == parent && seen_ip);
}

SITE(store, "mov %eax, (%rdi); nop; ret");

HANDLER(allow_store)
{
	CHECK(REGISTER(RIP) == (greg_t)store_site + 2);
	REGISTER(RDI) = (greg_t)&done;
}

static void fault_in_a_moved_instruction(void)
{
	int target;

	for (int i = 0; i < HOT; i++)
		store((long)&target, 0, 0, SYS_getppid);
	CHECK(is_patched(store_site) == patching());
	handle(SIGSEGV, allow_store, 0);
	store(0, 0, 0, SYS_getppid);
	CHECK(done == getppid());
}

/* The instruction after a SYSCALL starts a critical section, which only an abort ends. */
long spin_in_rseq(void *rseq_cs_field, long spin);
extern unsigned char rseq_site[];
__asm__(".data\n.balign 32\nrseq_section: .long 0, 0; .quad 1f, 2f - 1f, 3f\n"
	".text\n.balign 64\nspin_in_rseq:\n"
	"	lea rseq_section(%rip), %rdx; mov $110, %eax\n"
	"rseq_site: syscall\n"
	"	mov %rdx, (%rdi)\n"
	"1:	test %rsi, %rsi; jnz 1b\n"
	"2:	xor %eax, %eax; ret\n"
	"	.long 0x53053053\n"
	"3:	mov $1, %eax; ret\n");

static void rseq_aborts(void)
{
	struct rseq *rseq = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);

	CHECK(__rseq_size);
	for (int i = 0; i < HOT; i++)
		spin_in_rseq(&rseq->rseq_cs, 0);
	CHECK(is_patched(rseq_site) == patching());
	handle(SIGALRM, check_address, 0);
	alarm_every(5000);
	for (int i = 0; i < 20; i++)
		CHECK(spin_in_rseq(&rseq->rseq_cs, 1) == 1);
}

static void gs_base_is_the_programs(void)
{
	const unsigned long bases[] = { 0x1234000, 0xffff888000000000, 0 };

	handle(SIGALRM, check_address, 0);
	alarm_every(2000);
	for (int i = 0; i < 3; i++) {
		unsigned long base;

		__asm__ volatile("wrgsbase %0" : : "r"(bases[i]));
		for (signals = 0; signals < 10;)
			call(0, 0, 0, SYS_sched_yield);
		*(volatile char *)map(PAGE, PROT_WRITE) = 1;
		__asm__ volatile("rdgsbase %0" : "=r"(base));
		CHECK(base == bases[i]);
	}
}

MAIN(CASE(interrupted_call_shows_its_own_address), CASE(read_restarts),
     CASE(sleep_keeps_its_deadline_across_stops), CASE(registers_and_flags_survive),
     CASE(single_stepping_sees_the_programs_instructions), CASE(fault_in_a_moved_instruction),
     CASE(rseq_aborts), CASE(gs_base_is_the_programs))
