/*
 * random_walk MIB STEPS: after a byte of input, writes to that much memory at random. Another
 * byte ends it.
 */
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	uint64_t state = 1;
	volatile char *memory;
	size_t size;

	if (argc != 3)
		errx(2, "usage: random_walk MIB STEPS");
	size = strtoul(argv[1], NULL, 10) << 20;
	memory = malloc(size);
	if (!memory)
		err(1, "malloc");
	puts("ready");
	fflush(stdout);
	getchar();
	for (long steps = atol(argv[2]); steps > 0; steps--) {
		/* Knuth's MMIX generator, whose high bits are the good ones. */
		state = state * 6364136223846793005u + 1442695040888963407u;
		memory[(state >> 20) % size] = 1;
	}
	puts("done");
	fflush(stdout);
	getchar();
	return 0;
}
