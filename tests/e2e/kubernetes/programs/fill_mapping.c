// Makes the file argv[1], of argv[2] MiB, by stores to a shared mapping.
#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: fill_mapping FILE MIB");

	long size = atol(argv[2]) << 20;
	int file = open(argv[1], O_RDWR | O_CREAT, 0644);
	char *bytes = mmap(NULL, size, PROT_WRITE, MAP_SHARED, file, 0);

	if (bytes == MAP_FAILED || ftruncate(file, size))
		err(1, "%s", argv[1]);
	for (long at = 0; at < size; at += 4096)
		bytes[at] = 1;
	return msync(bytes, size, MS_SYNC) != 0;
}
