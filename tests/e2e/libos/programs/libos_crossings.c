/*
 * The ways into the kernel and back, which run with interrupts on. A processor takes an interrupt
 * at any instruction of them; the testbed does so with --count-instructions.
 */
#include "cases.h"
#include "own_address.h"

#define ARITHMETIC 0x8d5
#define INTERRUPTS 0x200
#define DIRECTION 0x400
#define ALIGNMENT_CHECK 0x40000
#define IDENTIFICATION 0x200000

/* More than the instructions of a call, or of the end of a fault. */
#define DELAYS 1500

#define KEPT "rbx, rbp, rdx, rdi, r8, r9, r10, r12, r13, r14, r15"

/*
 * Defines long NAME(flags, argument), which runs INSTRUCTION with those flags, the argument in RAX
 * and RSI, and a mark in REGISTERS and in the red zone. It returns 0 if none of them has changed.
 */
#define DAMAGE(name, instruction, registers) \
	long name(long flags, long argument); \
	extern unsigned char name##_site[]; \
	__asm__(".text\n.balign 256\n" #name ":\n" \
		".irp r, rbx, rbp, r12, r13, r14, r15; push %\\r; .endr\n" \
		"push %rdi; popf; pushf; mov %rsi, %rax; movq $77, -32(%rsp)\n" \
		"n = 1; .irp r, " registers "; mov $n, %\\r; n = n + 1; .endr\n" \
		#name "_site: " instruction "\n" \
		"mov %rax, %rax; pushf; pop %rax; xor (%rsp), %rax\n" \
		"n = 1; .irp r, " registers "; xor $n, %\\r; or %\\r, %rax; n = n + 1; .endr\n" \
		"xorq $77, -32(%rsp); or -32(%rsp), %rax\n" \
		"movq $0x202, (%rsp); popf\n" \
		".irp r, r15, r14, r13, r12, rbp, rbx; pop %\\r; .endr\n" \
		"ret\n")

DAMAGE(by_call, "syscall", KEPT ", rsi");
DAMAGE(by_fault, "mov %rsi, (%rax)", KEPT ", rcx, r11");

static char *page;

static long some_flags(void)
{
	static long count;

	return INTERRUPTS | (++count * 0x9e37 & ARITHMETIC);
}

static void call(void)
{
	CHECK(!by_call(some_flags(), SYS_getppid));
}

static void fault(void)
{
	CHECK(!madvise(page, PAGE, MADV_DONTNEED));
	CHECK(!by_fault(some_flags(), (long)page));
}

static void heat(void)
{
	for (int i = 0; i < HOT; i++)
		call();
	CHECK(is_patched(by_call_site) == patching());
}

/* Repeats the work until a timer ends, and starts it `step` instructions later each time. */
static void sweep(void (*work)(void), long step)
{
	timer_t timer;

	handle(SIGALRM, check_address, 0);
	CHECK(!timer_create(CLOCK_MONOTONIC, NULL, &timer));
	for (int i = 0; i < DELAYS; i++) {
		struct itimerspec delay = { .it_value.tv_nsec = 200000 };
		long lag = 1 + i * step;

		CHECK(!timer_settime(timer, 0, &delay, NULL));
		__asm__ volatile("1: loop 1b" : "+c"(lag));
		while (signals == i)
			work();
	}
}

static void interrupts_anywhere_in_a_call(void)
{
	heat();
	sweep(call, 1);
}

static void interrupts_anywhere_in_a_fault(void)
{
	page = map(PAGE, PROT_READ | PROT_WRITE);
	sweep(fault, 13);
}

static void every_set_of_flags_survives(void)
{
	const long all = ARITHMETIC | DIRECTION | ALIGNMENT_CHECK | IDENTIFICATION;
	long flags = 0;

	heat();
	page = map(PAGE, PROT_READ | PROT_WRITE);
	do {
		CHECK(!by_call(INTERRUPTS | flags, SYS_getppid));
		CHECK(!madvise(page, PAGE, MADV_DONTNEED));
		CHECK(!by_fault(INTERRUPTS | flags, (long)page));
		flags = (flags - all) & all;
	} while (flags);
}

/* An interrupt brings these flags into the kernel, where a switch of threads keeps them. */
THREAD(spin_with_rare_flags)
{
	__asm__ volatile("pushf; orl %0, (%%rsp); popf; 1: jmp 1b"
			 : : "i"(ALIGNMENT_CHECK | IDENTIFICATION));
	return NULL;
}

static void a_sleeper_does_not_get_another_threads_flags(void)
{
	long switches;
	struct rusage usage;

	pin_to(0);
	heat();
	spawn(spin_with_rare_flags, NULL);
	do {
		CHECK(!by_call(some_flags(), SYS_sched_yield));
		CHECK(!getrusage(RUSAGE_THREAD, &usage));
		switches = usage.ru_nivcsw;
	} while (switches < 50);
}

MAIN(CASE(interrupts_anywhere_in_a_call), CASE(interrupts_anywhere_in_a_fault),
     CASE(every_set_of_flags_survives), CASE(a_sleeper_does_not_get_another_threads_flags))
