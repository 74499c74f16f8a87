// Sends its input to a stream socket and prints the answer, or says why it cannot connect.
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int copy(int from, int to)
{
	static char buffer[1 << 16];
	ssize_t len;

	while ((len = read(from, buffer, sizeof(buffer))) > 0)
		if (write(to, buffer, len) != len)
			return -1;
	return len;
}

int main(int argc, char **argv)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", argv[argc - 1]);
	if (connect(fd, (struct sockaddr *)&address, sizeof(address)))
		return puts(strerror(errno)) < 0;
	return copy(0, fd) || shutdown(fd, SHUT_WR) || copy(fd, 1);
}
