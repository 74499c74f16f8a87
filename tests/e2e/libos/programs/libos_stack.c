/* The kernel never writes to a process's stack, and the stack behaves as on Linux. */
#include "cases.h"
#include "site.h"

#define MSR_X2APIC_ID 0x802
#define MSR_X2APIC_ICR 0x830
#define ICR_NMI 0x400
/* Enough for some to fall on each instruction of a call. */
#define NMIS 400

/*
 * Fills `words` below the stack pointer, then spins and makes a system call
 * `rounds` times. Returns whether they are intact.
 */
long canaries_survive(long words, long rounds);
extern unsigned char canaries_site[];
__asm__(".text\n.balign 128\ncanaries_survive:\n"
	"	movabs $0x5a5aa5a5c3c33c3c, %r8\n"
	"	neg %rdi\n"
	"	mov %rdi, %rdx\n"
	"1:	mov %r8, (%rsp,%rdx,8)\n"
	"	inc %rdx\n"
	"	jnz 1b\n"
	"2:	mov $50, %edx\n"
	"3:	dec %edx\n"
	"	jnz 3b\n"
	"	mov $110, %eax\n"
	"canaries_site: syscall\n"
	"	dec %rsi\n"
	"	jnz 2b\n"
	"	xor %eax, %eax\n"
	"4:	cmp %r8, (%rsp,%rdi,8)\n"
	"	jne 5f\n"
	"	inc %rdi\n"
	"	jnz 4b\n"
	"	inc %eax\n"
	"5:	ret\n");

static volatile int signals, done, apic_id = -1, nmis;

HANDLER(count_signal)
{
	signals++;
}

/* Each change of a mapped page's protection interrupts the other CPU. */
THREAD(send_interrupts)
{
	volatile char *page = map(PAGE, PROT_READ | PROT_WRITE);

	pin_to(1);
	while (!done) {
		*page = 1;
		CHECK(!mprotect((void *)page, PAGE, PROT_READ));
		CHECK(!mprotect((void *)page, PAGE, PROT_READ | PROT_WRITE));
		signals++;
	}
	return NULL;
}

static void stack_survives_interrupts(void)
{
	spawn(send_interrupts, NULL);
	pin_to(0);
	/* The other thread may have sent many before this one runs again. */
	signals = 0;
	do
		CHECK(canaries_survive(256, HOT));
	while (signals < 300);
	CHECK(is_patched(canaries_site) == patching());
}

static void red_zone_survives_signals(void)
{
	handle(SIGALRM, count_signal, 0);
	alarm_every(2000);
	while (signals < 100)
		CHECK(canaries_survive(128 / 8, HOT));
}

/* On a page of its own: the testbed's KVM must read this WRMSR, and a patch unmaps a page briefly. */
void write_msr(unsigned int msr, unsigned int low, unsigned int high);
__asm__(".text\n.balign 4096\nwrite_msr:\n"
	"	mov %edi, %ecx\n"
	"	mov %esi, %eax\n"
	"	wrmsr\n"
	"	ret\n"
	".balign 4096\n");

THREAD(send_nmis)
{
	pin_to(1);
	while (apic_id < 0)
		;
	for (; nmis < NMIS; nmis++) {
		write_msr(MSR_X2APIC_ICR, ICR_NMI, apic_id);
		usleep(500);
	}
	return NULL;
}

static long nmis_taken(void)
{
	FILE *file = fopen("/proc/interrupts", "r");
	char line[256];
	long count = -1;

	CHECK(file);
	while (fgets(line, sizeof(line), file) && sscanf(line, " NMI: %ld", &count) != 1)
		;
	fclose(file);
	return count;
}

/* Only ring 0 can send an NMI; in ring 3 the attempt must fault. */
static void run_under_nmis(void)
{
	long before = nmis_taken();
	int id;

	spawn(send_nmis, NULL);
	pin_to(0);
	__asm__ volatile("rdmsr" : "=a"(id) : "c"(MSR_X2APIC_ID) : "rdx");
	apic_id = id;
	while (nmis < NMIS)
		CHECK(canaries_survive(256, 100));
	CHECK(nmis_taken() > before);
}

static void stack_survives_nmis(void)
{
	int status = status_after(run_under_nmis);

	CHECK(ring() ? killed_by(status, SIGSEGV) : status == 0);
}

SITE(stackless, "mov %r8, %rsp; ret");

/* Calls, page faults and interrupts all come while RSP points nowhere. */
static void no_stack_is_needed(void)
{
	char *pages = map(64 * PAGE, PROT_READ | PROT_WRITE);
	long parent = getppid();

	for (int i = 0; i < HOT; i++) {
		long result;

		__asm__ volatile("lea 1f(%%rip), %%rax; lea -136(%%rsp), %%r8; mov %%rax, (%%r8)\n"
				 "mov $-1, %%rsp; movb $1, (%1); mov $110, %%ecx; jmp stackless\n"
				 "1: lea 128(%%rsp), %%rsp"
				 : "=&a"(result) : "r"(pages + i % 64 * PAGE)
				 : "rcx", "r8", "r11", "memory");
		CHECK(result == parent);
	}
	CHECK(is_patched(stackless_site) == patching());
}

static __attribute__((noinline)) int descend(long depth)
{
	volatile char frame[1024];

	frame[0] = 1;
	return depth ? descend(depth - 1) + frame[0] : 0;
}

static void stack_grows(void)
{
	CHECK(descend(4000) == 4000);
}

static void overflow(void)
{
	struct rlimit limit = { 1 << 20, 1 << 20 };

	CHECK(!setrlimit(RLIMIT_STACK, &limit));
	descend(1 << 20);
}

static void overflow_kills(void)
{
	CHECK(killed_by(status_after(overflow), SIGSEGV));
}

static char other_stack[1 << 16];

HANDLER(exit_if_on_other_stack)
{
	char *here = __builtin_frame_address(0);

	_exit(here < other_stack || here >= other_stack + sizeof(other_stack));
}

static void overflow_is_caught_on_sigaltstack(void)
{
	stack_t stack = { .ss_sp = other_stack, .ss_size = sizeof(other_stack) };

	CHECK(!sigaltstack(&stack, NULL));
	handle(SIGSEGV, exit_if_on_other_stack, SA_ONSTACK);
	overflow();
	CHECK(!"overflowed");
}

MAIN(CASE(stack_survives_interrupts), CASE(red_zone_survives_signals), CASE(stack_survives_nmis),
     CASE(no_stack_is_needed), CASE(stack_grows), CASE(overflow_kills),
     CASE(overflow_is_caught_on_sigaltstack))
