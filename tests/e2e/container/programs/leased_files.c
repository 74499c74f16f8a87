// Takes lines of "VERB PATH". Between them it keeps opening the last path, so that file stays leased.
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/xattr.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d", __LINE__))

static const char *contents(const char *path)
{
	static char text[64];
	int file = open(path, O_RDONLY);
	ssize_t len;

	if (file < 0)
		return strerrorname_np(errno);
	CHECK((len = read(file, text, sizeof(text) - 1)) >= 0);
	text[len] = 0;
	close(file);
	return text;
}

// Those that the guest has waited for. Under runc there are none.
static long requests(void)
{
	FILE *table = fopen("/proc/self/mountstats", "r");
	long by_virtqueue = 0, by_port = 0;
	char line[4096], *counts;

	CHECK(table);
	while (fgets(line, sizeof(line), table))
		if ((counts = strstr(line, "virtqueue=")))
			CHECK(sscanf(counts, "virtqueue=%ld port=%ld", &by_virtqueue, &by_port) == 2);
	fclose(table);
	return by_virtqueue + by_port;
}

// What an exec asks.
static ssize_t capabilities_size(const char *path)
{
	return getxattr(path, "security.capability", NULL, 0);
}

static long requests_for_1000_opens(const char *path)
{
	long before = requests();

	for (int i = 0; i < 1000; i++) {
		contents(path);
		capabilities_size(path);
	}
	return requests() - before;
}

static long requests_for_1000_writes(const char *path)
{
	int file = open(path, O_WRONLY);
	long before = requests();

	for (int i = 0; i < 1000; i++)
		CHECK(write(file, "x", 1) == 1);
	close(file);
	return requests() - before;
}

static int lock(const char *path)
{
	int first = open(path, O_RDONLY), second = open(path, O_RDONLY);

	CHECK(first >= 0 && second >= 0 && !flock(first, LOCK_EX));
	CHECK(flock(second, LOCK_EX | LOCK_NB) && errno == EAGAIN);
	close(second);
	return first;
}

int main(void)
{
	char verb[16], path[256];
	int locked = -1;

	setlinebuf(stdout);
	while (scanf("%15s %255s", verb, path) == 2) {
		if (!strcmp(verb, "count"))
			printf("%ld\n", requests_for_1000_opens(path));
		else if (!strcmp(verb, "write"))
			printf("%ld\n", requests_for_1000_writes(path));
		else if (!strcmp(verb, "capabilities"))
			printf("%zd\n", capabilities_size(path));
		else if (!strcmp(verb, "lock"))
			locked = lock(path), puts("locked");
		else if (!strcmp(verb, "close"))
			close(locked), puts("closed");
		else
			puts(contents(path));
		while (!poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 1))
			contents(path), capabilities_size(path);
	}
	return 0;
}
