// build: gcc -m32 -nostdlib -static -fno-pie -no-pie
/* A 32-bit program. It makes many system calls, then exits with 40 plus its ring. */
enum { EXIT = 1, GETPID = 20 };

static int call(int number, int argument)
{
	__asm__ volatile("int $0x80" : "+a"(number) : "b"(argument));
	return number;
}

void _start(void)
{
	unsigned short cs;

	for (int i = 0; i < 3000; i++)
		if (call(GETPID, 0) <= 0)
			call(EXIT, 1);
	__asm__ volatile("mov %%cs, %0" : "=r"(cs));
	call(EXIT, 40 + (cs & 3));
}
