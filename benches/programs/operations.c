/*
 * Repeats small operations on request. Each line of input is "NAME COUNT". The answer gives the
 * operations done and the system calls that trapped, which is 0 outside X-LibOS.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define TREE "/usr/include"
#define COPY_BLOCK 1024
#define COPY_BLOCKS 2000

#define must(condition) do { if (!(condition)) err(1, "%s", #condition); } while (0)

static const char *self;
static long files_seen;

static void reap(pid_t child)
{
	int status = -1;

	must(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static long null_call(long count)
{
	for (long i = 0; i < count; i++)
		getppid();
	return count;
}

static long call_mix(long count)
{
	for (long i = 0; i < count; i++) {
		close(dup(0));
		getpid();
		getuid();
		umask(022);
	}
	return count;
}

static void bounce(int to, int from, long count)
{
	char byte = 0;

	for (long i = 0; i < count; i++)
		must(write(to, &byte, 1) == 1 && read(from, &byte, 1) == 1);
}

static void close_both(int ends[2])
{
	close(ends[0]);
	close(ends[1]);
}

static long pipe_to_self(long count)
{
	int ends[2];

	must(pipe(ends) == 0);
	bounce(ends[1], ends[0], count);
	close_both(ends);
	return count;
}

static long pipe_to_child(long count)
{
	int there[2], back[2];
	pid_t child;
	char byte;

	must(pipe(there) == 0 && pipe(back) == 0);
	child = fork();
	if (child == 0) {
		for (long i = 0; i < count; i++)
			must(read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1);
		_exit(0);
	}
	bounce(there[1], back[0], count);
	reap(child);
	close_both(there);
	close_both(back);
	return count;
}

static long map_and_touch(long count)
{
	for (long i = 0; i < count; i++) {
		volatile char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE,
					   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		must(page != MAP_FAILED);
		*page = 1;
		munmap((void *)page, 4096);
	}
	return count;
}

static long fork_and_wait(long count)
{
	for (long i = 0; i < count; i++) {
		pid_t child = fork();

		if (child == 0)
			_exit(0);
		reap(child);
	}
	return count;
}

static _Noreturn void exec_again(long count)
{
	char left[24];

	if (count == 0)
		_exit(0);
	snprintf(left, sizeof(left), "%ld", count - 1);
	execl(self, self, left, (char *)NULL);
	err(1, "%s", self);
}

static long exec_chain(long count)
{
	pid_t child = fork();

	if (child == 0)
		exec_again(count);
	reap(child);
	return count;
}

static long copy_blocks(long count)
{
	int from = open("/tmp/from", O_RDWR | O_CREAT, 0600);
	int to = open("/tmp/to", O_WRONLY | O_CREAT, 0600);
	char block[COPY_BLOCK];

	must(from >= 0 && to >= 0);
	if (lseek(from, 0, SEEK_END) == 0)
		must(ftruncate(from, COPY_BLOCK * COPY_BLOCKS) == 0);
	for (long i = 0; i < count; i++) {
		if (i % COPY_BLOCKS == 0)
			must(lseek(from, 0, SEEK_SET) == 0 && lseek(to, 0, SEEK_SET) == 0);
		must(read(from, block, COPY_BLOCK) == COPY_BLOCK);
		must(write(to, block, COPY_BLOCK) == COPY_BLOCK);
	}
	close(from);
	close(to);
	return count;
}

static long lock_and_unlock(int file, short type, long count)
{
	struct flock lock = { .l_type = type, .l_len = 1 }, unlock = { .l_type = F_UNLCK, .l_len = 1 };

	must(file >= 0);
	for (long i = 0; i < count; i++)
		must(fcntl(file, F_SETLK, &lock) == 0 && fcntl(file, F_SETLK, &unlock) == 0);
	close(file);
	return count;
}

static long lock_own_file(long count)
{
	return lock_and_unlock(open("/tmp/locked", O_RDWR | O_CREAT, 0600), F_WRLCK, count);
}

static long lock_hosts_file(long count)
{
	return lock_and_unlock(open("/proc/self/exe", O_RDONLY), F_RDLCK, count);
}

static int see(const char *path, const struct stat *status, int kind)
{
	(void)path, (void)status;
	files_seen += kind == FTW_F;
	return files_seen == 0 && kind == FTW_F;
}

static int see_and_read(const char *path, const struct stat *status, int kind)
{
	static char buffer[65536];

	if (kind == FTW_F) {
		int file = open(path, O_RDONLY);

		must(file >= 0);
		while (read(file, buffer, sizeof(buffer)) > 0)
			;
		close(file);
	}
	return see(path, status, kind);
}

/* Visits the first `count` files of the tree. */
static long visit(int (*visitor)(const char *, const struct stat *, int), long count)
{
	files_seen = -count;
	must(ftw(TREE, visitor, 16) >= 0);
	return count + files_seen;
}

static long walk_tree(long count)
{
	return visit(see, count);
}

static long read_tree(long count)
{
	return visit(see_and_read, count);
}

static const struct {
	const char *name;
	long (*repeat)(long count);
} operations[] = {
	{ "getppid", null_call }, { "mix", call_mix }, { "pipe", pipe_to_self },
	{ "switch", pipe_to_child }, { "mmap", map_and_touch }, { "fork", fork_and_wait },
	{ "exec", exec_chain }, { "copy", copy_blocks }, { "walk", walk_tree },
	{ "read", read_tree }, { "lock", lock_hosts_file }, { "lock-own", lock_own_file },
};

static long calls_trapped(void)
{
	FILE *stats = fopen("/proc/xlibos/stats", "r");
	long trapped = 0;

	if (stats) {
		must(fscanf(stats, "calls_trapped %ld", &trapped) == 1);
		fclose(stats);
	}
	return trapped;
}

static long repeat(const char *name, long count)
{
	for (size_t i = 0; i < sizeof(operations) / sizeof(*operations); i++)
		if (!strcmp(name, operations[i].name))
			return operations[i].repeat(count);
	errx(1, "no operation is called %s", name);
}

int main(int argc, char **argv)
{
	char name[16];
	long count;

	self = argv[0];
	if (argc > 1)
		exec_again(atol(argv[1]));
	while (scanf("%15s %ld", name, &count) == 2) {
		long before = calls_trapped(), done = repeat(name, count);

		printf("%ld %ld\n", done, calls_trapped() - before);
		fflush(stdout);
	}
	return 0;
}
