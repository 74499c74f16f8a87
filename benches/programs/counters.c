/* Prints /proc/xlibos/stats and an empty line for each byte of input, in three system calls. */
#include <err.h>
#include <fcntl.h>
#include <unistd.h>

int main(void)
{
	int stats = open("/proc/xlibos/stats", O_RDONLY);
	char text[512];

	while (read(0, text, 1) == 1) {
		ssize_t length = pread(stats, text, sizeof(text) - 1, 0);

		if (length <= 0)
			err(1, "/proc/xlibos/stats");
		text[length++] = '\n';
		if (write(1, text, length) != length)
			err(1, "stdout");
	}
	return 0;
}
