// Takes lines of "WRITES OWNER MODE", and changes a file as an archiver does.
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int file = argc == 2 ? open(argv[1], O_WRONLY | O_CREAT, 0644) : -1;
	unsigned int writes, owner, mode;

	setlinebuf(stdout);
	while (scanf("%u %u %o", &writes, &owner, &mode) == 3) {
		if (write(file, "x", writes) != (ssize_t)writes || fchown(file, owner, owner) ||
		    fchmod(file, mode))
			err(1, "change the file");
		puts("done");
	}
	return 0;
}
