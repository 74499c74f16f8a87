/*
 * Usage: dirty MIB PAGES. Fills its memory, then rewrites PAGES pages every 10 ms, all of them in
 * turn. It ends if a page does not hold what was last written to it.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct page {
	unsigned long stamp, rest[511];
};

/* Every other lap leaves some pages all zeros, which a migration sends in a way of its own. */
static unsigned long value(unsigned long stamp, unsigned long total)
{
	return stamp % 8 == 0 && (stamp / total + stamp % total / 8) % 2 ? 0 : stamp + 1;
}

int main(int count, char **arguments)
{
	unsigned long total, burst, stamp = 0;
	struct page *pages;

	if (count != 3)
		return 2;
	total = atol(arguments[1]) << 8;
	burst = atol(arguments[2]);
	pages = mmap(NULL, total << 12, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (pages == MAP_FAILED || !total)
		return 2;
	for (; stamp < total; stamp++)
		pages[stamp].stamp = burst ? value(stamp, total) : stamp + 1;
	dprintf(1, "filled\n");
	if (!burst)
		pause();
	for (;;) {
		for (unsigned long step = 0; step < burst; step++, stamp++) {
			if (pages[stamp % total].stamp != value(stamp - total, total))
				return dprintf(1, "page %lu is stale\n", stamp % total), 1;
			pages[stamp % total].stamp = value(stamp, total);
			if (stamp % total == 0)
				dprintf(1, "lap\n");
		}
		usleep(10000);
	}
}
