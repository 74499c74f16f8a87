/* What `cargo xtask run` shows: this process's ring, and how its system calls reach Linux. */
#include <stdio.h>
#include <unistd.h>

#define CALLS 1000000

int main(void)
{
	unsigned long trapped, direct, patched;
	unsigned short cs;
	FILE *stats;
	int fields;

	__asm__("mov %%cs, %0" : "=r"(cs));
	printf("This process runs at CPL %d.\n", cs & 3);

	for (int i = 0; i < CALLS; i++)
		getppid();

	stats = fopen("/proc/xlibos/stats", "r");
	if (!stats) {
		perror("/proc/xlibos/stats");
		return 1;
	}
	fields = fscanf(stats, "calls_trapped %lu calls_direct %lu sites_patched %lu",
			&trapped, &direct, &patched);
	fclose(stats);
	if (fields != 3) {
		fputs("/proc/xlibos/stats lacks a counter\n", stderr);
		return 1;
	}
	printf("It called getppid %d times. /proc/xlibos/stats now says:\n", CALLS);
	printf("  calls_trapped %lu\n  calls_direct %lu\n  sites_patched %lu\n",
	       trapped, direct, patched);
	if (trapped + direct)
		printf("%.2f%% of the system calls were direct.\n",
		       100.0 * direct / (trapped + direct));
	return 0;
}
