/* The kernel's records of a process's mappings count against its cgroup, while they last. */
#include "cases.h"

#define MAPPINGS 40000
/* Linux takes a little more for each than this. */
#define THEIR_SIZE (MAPPINGS * 150L)
/* Charges are batched, and the process has other costs. */
#define SLACK (THEIR_SIZE / 4)

static long charged(void)
{
	FILE *file = fopen("/sys/fs/cgroup/memory.current", "r");
	long bytes;

	CHECK(file && fscanf(file, "%ld", &bytes) == 1);
	fclose(file);
	return bytes;
}

/* They touch no page. Neighbours differ, so that they cannot merge. */
static char *map_many(void)
{
	char *area = map(MAPPINGS * PAGE, PROT_NONE);

	for (long i = 0; i < MAPPINGS; i += 2)
		CHECK(!mprotect(area + i * PAGE, PAGE, PROT_READ));
	return area;
}

/* Linux frees them after a grace period. */
static void await_charge_below(long limit)
{
	for (double end = now() + 60; charged() >= limit; usleep(10000))
		CHECK(now() < end);
}

static void are_charged_until_unmapped(void)
{
	long before = charged();
	char *area = map_many();

	CHECK(charged() - before > THEIR_SIZE);
	CHECK(!munmap(area, MAPPINGS * PAGE));
	await_charge_below(before + SLACK);
}

static long before_fork;

/* The CPU that it leaves idle keeps its page tables. */
static void check_own_charge(void)
{
	pin_to(1);
	CHECK(charged() - before_fork > THEIR_SIZE);
}

static void are_charged_again_for_a_child_until_it_ends(void)
{
	pin_to(0);
	map_many();
	before_fork = charged();
	CHECK(status_after(check_own_charge) == 0);
	await_charge_below(before_fork + SLACK);
}

MAIN(CASE(are_charged_until_unmapped), CASE(are_charged_again_for_a_child_until_it_ends))
