/* Fails if a file that it has just made is from the future, which make(1) would complain of. */
#include <err.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static long long nanoseconds(struct timespec time)
{
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(void)
{
	for (int i = 0; i < 20; i++) {
		int file = open("/new", O_WRONLY | O_CREAT | O_EXCL, 0600);
		struct timespec now;
		struct stat status;

		if (file < 0 || clock_gettime(CLOCK_REALTIME, &now) || fstat(file, &status) ||
		    close(file) || unlink("/new"))
			err(1, "/new");
		if (nanoseconds(status.st_mtim) > nanoseconds(now))
			errx(1, "%lld ns ahead", nanoseconds(status.st_mtim) - nanoseconds(now));
	}
	return 0;
}
