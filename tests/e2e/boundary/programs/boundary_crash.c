// Does to its own VM what the argument names.
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>

#include "machine.h"

#define WRITE_PROTECT (1ull << 16)

static void triple_fault(void)
{
	static const char no_table[10];

	asm volatile("cli; lidt %0; ud2" : : "m"(no_table));
}

// More than the log holds, of text that would clear a terminal or end a JSON string.
static void flood(void)
{
	for (int i = 0; i < 8192; i++)
		asm volatile("outl %0, %w1" : : "a"(i & 1 ? 0x4a325b1b : 0x0aff0022), "d"(0x3f8));
}

// Puts code at the start of a system call, and makes that call.
static void run_in_kernel(const void *code, size_t size)
{
	FILE *symbols = fopen("/proc/kallsyms", "r");
	uint64_t address = 0, control;
	char line[256];

	if (!symbols)
		err(1, "/proc/kallsyms");
	while (!address && fgets(line, sizeof(line), symbols))
		if (strstr(line, " __x64_sys_getsid\n"))
			address = strtoull(line, NULL, 16);
	fclose(symbols);
	if (!address)
		errx(1, "cannot find the kernel's getsid");
	asm volatile("cli; mov %%cr0, %0" : "=r"(control));
	asm volatile("mov %0, %%cr0" : : "r"(control & ~WRITE_PROTECT) : "memory");
	memcpy((void *)address, code, size);
	asm volatile("mov %0, %%cr0; sti" : : "r"(control) : "memory");
	getsid(0);
}

static sigjmp_buf after_signal;

static void leave_handler(int signal)
{
	siglongjmp(after_signal, signal);
}

// KVM must emulate an access to a device, and does not know paddb. First here, then in the kernel.
static void defeat_emulation(void)
{
	volatile uint32_t *device = map_device(FILE_SYSTEM);
	// movabs $device, %rax; paddb (%rax), %xmm0
	uint8_t code[14] = {0x48, 0xb8, [10] = 0x66, 0x0f, 0xfc, 0x00};

	if (!sigsetjmp(after_signal, 1)) {
		signal(SIGILL, leave_handler);
		asm volatile("paddb (%0), %%xmm0" : : "r"(device) : "xmm0");
		errx(1, "KVM emulated paddb");
	}
	puts("SIGILL");
	wait_for_end_of_input();
	memcpy(code + 2, &device, sizeof(device));
	run_in_kernel(code, sizeof(code));
}

int main(int argc, char **argv)
{
	const char *what = argc >= 2 ? argv[1] : "";

	if (!strcmp(what, "emulation"))
		defeat_emulation();
	puts("ready");
	wait_for_end_of_input();
	if (!strcmp(what, "spin")) {
		asm volatile("cli");
		for (;;)
			;
	}
	if (!strcmp(what, "flood"))
		flood();
	if (!strcmp(what, "flood") || !strcmp(what, "triple-fault"))
		triple_fault();
	// The last thing that it does is to write to the file named.
	if (argc == 3 && dprintf(creat(argv[2], 0644), "last words") < 0)
		err(1, "%s", argv[2]);
	if (!strcmp(what, "panic"))
		run_in_kernel("\x0f\x0b", 2);
	errx(1, "survived '%s'", what);
}
