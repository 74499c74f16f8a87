/*
 * Leaves evidence in a file of whether it ran, and how often. It prints "ready" once it has begun.
 *
 * witness count FILE   appends 1, 2, 3... for ever
 * witness lock FILE    the same, while it holds a flock and a record lock on FILE
 * witness flock FD     takes a flock on a descriptor, and exits
 * witness store FILE   stores through a shared mapping of all of FILE, and sleeps
 * witness map FILE     maps FILE, and shows its start and its end for each line of input
 * witness listen PORT  listens on the loopback, and never accepts
 */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

static int open_file(const char *path, int flags)
{
	int file = open(path, flags, 0644);

	if (file < 0)
		err(1, "%s", path);
	return file;
}

static void count(const char *path, int locks)
{
	int file = open_file(path, O_WRONLY | O_CREAT | O_APPEND);

	if (locks && (flock(file, LOCK_EX) || lockf(file, F_LOCK, 0)))
		err(1, "lock");
	for (long number = 1;; number++) {
		if (dprintf(file, "%ld\n", number) < 0)
			err(1, "write");
		if (number == 1)
			dprintf(1, "ready\n");
		usleep(100000);
	}
}

static char *map(const char *path, int is_shared, size_t *size)
{
	int file = open_file(path, is_shared ? O_RDWR : O_RDONLY);
	char *bytes;

	*size = lseek(file, 0, SEEK_END);
	bytes = mmap(NULL, *size, PROT_READ | (is_shared ? PROT_WRITE : 0),
		     is_shared ? MAP_SHARED : MAP_PRIVATE, file, 0);
	if (bytes == MAP_FAILED)
		err(1, "mmap");
	close(file);
	return bytes;
}

int main(int argc, char **argv)
{
	size_t size;
	char *bytes;

	if (argc != 3)
		errx(2, "usage: witness VERB FILE");
	if (!strcmp(argv[1], "count") || !strcmp(argv[1], "lock"))
		count(argv[2], !strcmp(argv[1], "lock"));
	if (!strcmp(argv[1], "flock"))
		return flock(atoi(argv[2]), LOCK_EX) ? 1 : 0;
	if (!strcmp(argv[1], "map")) {
		bytes = map(argv[2], 0, &size);
		dprintf(1, "ready %c\n", bytes[0]);
		while (getchar() == '\n')
			dprintf(1, "mapped %c%c\n", bytes[0], bytes[size - 1]);
		return 0;
	}
	if (!strcmp(argv[1], "store")) {
		bytes = map(argv[2], 1, &size);
		memset(bytes, 's', size);
	} else {
		struct sockaddr_in address = { .sin_family = AF_INET };
		int listener = socket(AF_INET, SOCK_STREAM, 0);

		address.sin_port = htons(atoi(argv[2]));
		if (listener < 0 || bind(listener, (void *)&address, sizeof(address)) ||
		    listen(listener, 4096))
			err(1, "listen");
	}
	dprintf(1, "ready\n");
	for (;;)
		pause();
}
