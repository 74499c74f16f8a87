/* What faults on Linux faults here, with the same signal at the same place. */
#include "cases.h"

static sigjmp_buf recovery;
static siginfo_t seen;
static greg_t seen_ip, seen_cs, seen_error;
static char *fault_ip;
/* A loop counter that siglongjmp() does not lose. */
static int turn;

HANDLER(record)
{
	seen = *info;
	seen_ip = REGISTER(RIP);
	seen_cs = REGISTER(CSGSFS) & 0xffff;
	seen_error = REGISTER(ERR);
	siglongjmp(recovery, 1);
}

/* Runs `code` with `operand` in RAX. The signal must report the address of its label 1. */
#define RAISES(signal, code, operand) \
	do { \
		handle(signal, record, 0); \
		if (!sigsetjmp(recovery, 1)) { \
			__asm__ volatile("lea 1f(%%rip), %%rcx; mov %%rcx, %0; " code \
					 : "=m"(fault_ip) : "a"(operand) : "rcx", "memory"); \
			CHECK(!"faulted: " code); \
		} \
		CHECK(seen.si_signo == signal && seen_ip == (greg_t)fault_ip && seen_cs == 0x33); \
		CHECK(ring() == usual_ring()); \
	} while (0)

static void null_and_unmapped(void)
{
	const long user_write = 6;

	RAISES(SIGSEGV, "1: movb $0, (%%rax)", 0L);
	CHECK(seen.si_code == SEGV_MAPERR && !seen.si_addr && seen_error == user_write);
	RAISES(SIGSEGV, "1: cmpb $0, (%%rax)", MAP_FAILED);
	CHECK(seen.si_addr == MAP_FAILED);
	RAISES(SIGSEGV, "1: cmpb $0, (%%rax)", 0xdeadbeefdeadbeefUL);
	CHECK(seen.si_code == SI_KERNEL);
}

static void protections(void)
{
	char *page = map(PAGE, PROT_READ | PROT_WRITE);

	*page = 1;
	CHECK(!mprotect(page, PAGE, PROT_READ));
	RAISES(SIGSEGV, "1: movb $0, (%%rax)", page);
	CHECK(seen.si_code == SEGV_ACCERR && seen.si_addr == page && *page == 1);
	RAISES(SIGSEGV, "1: movb $0, (%%rax)", (void *)protections);
	CHECK(!mprotect(page, PAGE, PROT_NONE));
	RAISES(SIGSEGV, "1: cmpb $0, (%%rax)", page);
}

static void wild_jumps(void)
{
	void *targets[] = { NULL, map(PAGE, PROT_READ), MAP_FAILED, (void *)0xffff888000001000 };

	handle(SIGSEGV, record, 0);
	for (turn = 0; turn < 4; turn++) {
		if (!sigsetjmp(recovery, 1))
			__asm__ volatile("jmp *%0" : : "r"(targets[turn]));
		CHECK(seen_ip == (greg_t)targets[turn]);
	}
}

static void past_end_of_file(void)
{
	char *page = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0);

	RAISES(SIGBUS, "1: cmpb $0, (%%rax)", page);
}

static void bad_instructions(void)
{
	RAISES(SIGILL, "1: ud2", 0);
	RAISES(SIGFPE, "xor %%ecx, %%ecx; 1: div %%ecx", 1);
	RAISES(SIGTRAP, "int3; 1:", 0);
	RAISES(SIGSEGV, "1: mov %%eax, %%ds", 0x1234);
}

/* The patcher leaves these where other code may jump. */
static void invalid_opcodes(void)
{
	static const char opcodes[] = "\xea\x9a\x61\x60\x3f\x37\x2f\x27\x1f\x1e\x17\x16\x0e\x07\x06";
	char *code = map(PAGE, PROT_READ | PROT_WRITE | PROT_EXEC);

	handle(SIGILL, record, 0);
	for (turn = 0; opcodes[turn]; turn++) {
		*code = opcodes[turn];
		if (!sigsetjmp(recovery, 1))
			((void (*)(void))code)();
		CHECK(seen_ip == (greg_t)code);
	}
}

static void hlt(void)
{
	for (turn = 0; turn < 5; turn++) {
		RAISES(SIGSEGV, "1: hlt", 0);
		CHECK(seen.si_code == SI_KERNEL);
		usleep(1000);
	}
}

static void hlt_in_execute_only_code(void)
{
	unsigned char *code = map(PAGE, PROT_READ | PROT_WRITE);

	memcpy(code, (unsigned char[]){ 0xf4, 0xc3 }, 2);
	CHECK(!mprotect(code, PAGE, PROT_EXEC));
	handle(SIGSEGV, record, 0);
	if (!sigsetjmp(recovery, 1)) {
		((void (*)(void))code)();
		CHECK(!"faulted");
	}
	CHECK(seen_ip == (greg_t)code && seen.si_code == SI_KERNEL);
}

/* Interrupts keep arriving after a byte that looks like HLT, and two that look like INT. */
static void lookalikes_do_not_fault(void)
{
	for (double end = now() + 0.3; now() < end; usleep(100))
		__asm__ volatile("mov $200000, %%ecx; mov $0xf4, %%al; 1: loop 1b\n"
				 "mov $200000, %%ecx; mov $0xeccd, %%ax; 2: loop 2b"
				 : : : "rax", "rcx");
}

static void software_interrupts(void)
{
	unsigned char *code = map(PAGE, PROT_READ | PROT_WRITE | PROT_EXEC);
	const int nmi = 2, breakpoint = 3, overflow = 4, system_call = 0x80;
	static int vector;

	handle(SIGSEGV, record, 0);
	for (vector = 0; vector < 256; vector++) {
		if (vector == nmi || vector == breakpoint || vector == overflow ||
		    vector == system_call)
			continue;
		memcpy(code, (unsigned char[]){ 0xcd, vector, 0xc3 }, 3);
		if (!sigsetjmp(recovery, 1)) {
			((void (*)(void))code)();
			CHECK(!"faulted");
		}
		CHECK(seen_ip == (greg_t)code && seen.si_code == SI_KERNEL);
	}
}

static void kernel_refuses_bad_pointers(void)
{
	CHECK(syscall(SYS_getcwd, map(PAGE, PROT_READ), PAGE) == -1 && errno == EFAULT);
	CHECK(syscall(SYS_getcwd, 0xffff888000001000, PAGE) == -1 && errno == EFAULT);
}

static void vsyscall_page(void)
{
	long (*legacy_time)(long *) = (void *)0xffffffffff600400;

	CHECK(labs(legacy_time(NULL) - time(NULL)) < 60);
}

/* In ring 0 this turns interrupts off, until the kernel is next entered. */
static void popf_with_made_up_flags(void)
{
	volatile char *page = map(PAGE, PROT_READ | PROT_WRITE);
	unsigned long flags;

	__asm__ volatile("sub $128, %%rsp; push $0; popf; movb $1, (%1); pushf; pop %0\n"
			 "add $128, %%rsp" : "=r"(flags) : "r"(page) : "cc", "memory");
	CHECK(flags & 0x200);
}

MAIN(CASE(null_and_unmapped), CASE(protections), CASE(wild_jumps), CASE(past_end_of_file),
     CASE(bad_instructions), CASE(invalid_opcodes), CASE(hlt), CASE(hlt_in_execute_only_code), CASE(lookalikes_do_not_fault),
     CASE(software_interrupts), CASE(kernel_refuses_bad_pointers), CASE(vsyscall_page),
     CASE(popf_with_made_up_flags))
