// Plays with the tree in the directory named. Each line of input gets one line of output:
//   play SEED COUNT   makes random changes and enquiries, and prints each result
//   show              prints everything about each file, with its inode number and times
#define _GNU_SOURCE
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define LONGEST 100000

static uint64_t state;
// These stay open from turn to turn.
static int kept[3] = {-1, -1, -1};
static char buffer[LONGEST];

static unsigned below(unsigned limit)
{
	state = state * 6364136223846793005u + 1442695040888963407u;
	return (state >> 33) % limit;
}

static const char *some_path(char *path)
{
	static const char *const directories[] = {"", "", "d/", "d/", "e/", "d/e/"};

	strcpy(path, directories[below(6)]);
	return strcat(path, (const char *[]){"a", "b", "c"}[below(3)]);
}

static const char *some_directory(void)
{
	return (const char *[]){"d", "e", "d/e"}[below(3)];
}

static long digest(int file)
{
	uint32_t sum = 0;
	ssize_t len;

	for (off_t at = 0; (len = pread(file, buffer, sizeof(buffer), at)) > 0; at += len)
		for (ssize_t i = 0; i < len; i += 61)
			sum = sum * 31 + buffer[i] + len;
	return len < 0 ? -1 : (long)sum;
}

static long describe(int result, const struct stat *status)
{
	// The size of a directory depends on its history.
	long size = S_ISDIR(status->st_mode) ? 0 : status->st_size;

	return result < 0 ? -1 : (size * 100 + (long)status->st_nlink) * 0200000 + status->st_mode;
}

static long list(const char *path)
{
	struct dirent **entries;
	int count = scandir(path, &entries, NULL, alphasort);
	long sum = count;

	for (int i = 0; i < count; i++) {
		sum = sum * 7 % 1000003 + entries[i]->d_name[0] + entries[i]->d_type;
		free(entries[i]);
	}
	if (count >= 0)
		free(entries);
	return sum;
}

static long scribble(int file)
{
	size_t len = 1 + below(below(8) ? 6000 : LONGEST);

	memset(buffer, below(256), len);
	return pwrite(file, buffer, len, below(2) ? below(12000) : 0);
}

static long store(int file)
{
	struct stat status;
	char byte = below(256), *memory;

	if (fstat(file, &status) || !status.st_size)
		return 0;
	memory = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (memory == MAP_FAILED)
		return -1;
	memory[0] = byte;
	return munmap(memory, status.st_size);
}

static long shorten(int file)
{
	return ftruncate(file, below(9000));
}

static long with_file(const char *path, int flags, long (*action)(int))
{
	int file = open(path, flags, 0666), error;
	long result = file < 0 ? -1 : action(file);

	error = errno;
	if (file >= 0 && close(file))
		return -1;
	errno = error;
	return result;
}

static long act(unsigned kind, const char *path, const char *other)
{
	int *slot = &kept[below(3)];
	struct stat status = {0};
	char text[16] = "";

	switch (kind) {
	case 0: return with_file(path, O_WRONLY | O_CREAT, scribble);
	case 1: return with_file(path, O_WRONLY | O_CREAT | O_TRUNC, scribble);
	case 2: return with_file(path, O_WRONLY | O_CREAT | O_APPEND, scribble);
	case 3: return with_file(path, O_RDWR | O_CREAT | O_EXCL, scribble);
	case 4: return with_file(path, O_WRONLY, shorten);
	case 5: return with_file(path, O_RDWR, store);
	case 6: return unlink(path);
	case 7: return rename(path, other);
	case 8: return link(path, other);
	case 9: return symlink(below(2) ? "a" : "../d/b", path);
	case 10: case 11: return mkdir(some_directory(), 0777);
	case 12: return rmdir(some_directory());
	case 13: path = some_directory(); return rename(path, some_directory());
	case 14: return chmod(path, 0600 | below(0100));
	case 15: return setxattr(path, "user.x", "0123456789", below(10), 0);
	case 16: return getxattr(path, "user.x", text, sizeof(text));
	case 17: return readlink(path, text, sizeof(text));
	case 18: case 19: return describe(lstat(path, &status), &status);
	case 20: return list(below(2) ? "." : some_directory());
	case 21: close(*slot); return (*slot = open(path, O_RDWR)) < 0 ? -1 : 0;
	case 22: return scribble(*slot);
	case 23: return digest(*slot);
	case 24: return describe(fstat(*slot, &status), &status);
	default: return with_file(path, O_RDONLY, digest);
	}
}

static void play(int count)
{
	while (count--) {
		char path[16], other[16];
		unsigned kind = below(28);
		long result;

		some_path(path), some_path(other);
		result = act(kind, path, other);
		printf("%u:%s=%ld%s ", kind, path, result, result < 0 ? strerrorname_np(errno) : "");
	}
}

static void show(const char *path)
{
	struct dirent **entries;
	struct stat s;
	int count;

	if (lstat(path, &s))
		err(1, "%s", path);
	printf("%s:%lu,%o,%lu,%ld,%ld.%ld,%ld.%ld,%ld ", path, s.st_ino, s.st_mode, s.st_nlink, s.st_size,
	       s.st_mtime, s.st_mtim.tv_nsec, s.st_ctime, s.st_ctim.tv_nsec,
	       S_ISREG(s.st_mode) ? with_file(path, O_RDONLY, digest) : 0);
	count = S_ISDIR(s.st_mode) ? scandir(path, &entries, NULL, alphasort) : 0;
	for (int i = 2; i < count; i++) {
		char *child;

		if (asprintf(&child, "%s/%s", path, entries[i]->d_name) < 0)
			err(1, "asprintf");
		show(child);
		free(child);
	}
}

int main(int argc, char **argv)
{
	char line[64];
	int count;

	if (argc != 2 || chdir(argv[1]))
		err(1, "enter the tree");
	umask(022);
	while (fgets(line, sizeof(line), stdin)) {
		if (sscanf(line, "play %lu %d", &state, &count) == 2)
			play(count);
		else
			show(".");
		puts("");
		fflush(stdout);
	}
	return 0;
}
