/* Prints a new file's alignment for direct I/O, after a write and a read that keep only to that. */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char pages[2][8192] __attribute__((aligned(4096)));

int main(int argc, char **argv)
{
	assert(argc == 2);
	int fd = open(argv[1], O_RDWR | O_CREAT | O_DIRECT, 0600);
	struct statx status;

	assert(!statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status));
	assert(status.stx_mask & STATX_DIOALIGN);
	char *out = pages[0] + status.stx_dio_mem_align, *in = pages[1] + status.stx_dio_mem_align;
	ssize_t len = status.stx_dio_offset_align;

	assert(status.stx_dio_mem_align <= 4096 && len <= 4096);
	memset(out, 'x', len);
	assert(pwrite(fd, out, len, len) == len && pread(fd, in, len, len) == len);
	assert(!memcmp(in, out, len));
	printf("%zd\n", len);
	return 0;
}
