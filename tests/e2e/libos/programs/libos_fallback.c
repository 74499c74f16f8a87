/* What needs ring 3 gets it, by itself and for that process alone. */
#include "cases.h"
#include "site.h"

#include <asm/ldt.h>
#include <sys/prctl.h>

SITE(call, "cmp $-4096, %rax; ret");

static void far_call_to_32_bit_code(void)
{
	/* In 32-bit code: mov $41, %eax; inc %eax; lret. In 64-bit code INC is a prefix. */
	static const unsigned char code[] = { 0xb8, 41, 0, 0, 0, 0x40, 0xcb };
	char *low = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
	struct { uint32_t ip; uint16_t cs; } target = { (uintptr_t)low, 0x23 };
	int result;

	CHECK(low != MAP_FAILED);
	memcpy(low, code, sizeof(code));
	HEAT(call);
	__asm__ volatile("mov %%rsp, %%rbx; mov %2, %%rsp; lcall *(%1); mov %%rbx, %%rsp"
			 : "=&a"(result) : "r"(&target), "r"(low + 2 * PAGE) : "rbx", "memory");
	CHECK(result == 42);
	CHECK(call(0, 0, 0, SYS_getpid) == getpid());
}

/* As .NET restores a context. */
static void iret_with_the_selectors_of_a_signal_frame(void)
{
	HEAT(call);
	for (int i = 0; i < 100; i++) {
		__asm__ volatile("sub $128, %%rsp; mov %%rsp, %%rax; push $0x2b; push %%rax; pushf\n"
				 "push $0x33; lea 1f(%%rip), %%rax; push %%rax; iretq\n"
				 "1: add $128, %%rsp" : : : "rax", "memory");
		CHECK(call(0, 0, 0, SYS_getpid) == getpid());
		CHECK(ring() == usual_ring());
	}
	CHECK(is_patched(call_site) == patching());
}

static void loading_the_user_stack_segment(void)
{
	__asm__ volatile("mov %0, %%ss" : : "r"(0x2b));
	getppid();
	CHECK(ring() == usual_ring());
}

static void int_0x80_from_64_bit_code(void)
{
	long result = 20;

	__asm__ volatile("int $0x80" : "+a"(result) : : "r8", "r9", "r10", "r11");
	CHECK(result == getpid() && ring() == usual_ring());
}

static void use_an_ldt(void)
{
	struct user_desc segment = { .limit = 0xfffff, .seg_32bit = 1, .limit_in_pages = 1 };

	HEAT(call);
	CHECK(!syscall(SYS_modify_ldt, 1, &segment, sizeof(segment)));
	for (int i = 0; i < HOT; i++)
		CHECK(call(0, 0, 0, SYS_getpid) == getpid() && ring() == 3);
}

static void an_ldt_means_ring_3(void)
{
	CHECK(status_after(use_an_ldt) == 0);
	CHECK(ring() == usual_ring());
}

static void read_forbidden_tsc(void)
{
	CHECK(!prctl(PR_SET_TSC, PR_TSC_SIGSEGV));
	__asm__ volatile("rdtsc" : : : "rax", "rdx");
}

static void rdtsc_can_be_forbidden(void)
{
	CHECK(killed_by(status_after(read_forbidden_tsc), SIGSEGV));
}

MAIN(CASE(far_call_to_32_bit_code), CASE(iret_with_the_selectors_of_a_signal_frame),
     CASE(loading_the_user_stack_segment), CASE(int_0x80_from_64_bit_code),
     CASE(an_ldt_means_ring_3), CASE(rdtsc_can_be_forbidden))
