// build: musl-gcc -static -fstack-protector-all
/* Prints its ring, then overruns a buffer. musl answers that with HLT. */
#include <stdio.h>

static __attribute__((noipa)) void fill(volatile char *from, char *to)
{
	while (from < to)
		*from++ = 'x';
}

static __attribute__((noinline)) void overrun(void)
{
	char buffer[16];

	fill(buffer, __builtin_frame_address(0));
}

int main(void)
{
	unsigned short cs;

	__asm__("mov %%cs, %0" : "=r"(cs));
	printf("ring %d\n", cs & 3);
	fflush(stdout);
	overrun();
	puts("survived");
	return 0;
}
