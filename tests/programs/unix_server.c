/*
 * Usage: unix_server stream|dgram PATH COUNT. Serves that many clients, and leaves its node.
 * A stream's client is told its user and how much it has sent. Datagrams are printed.
 * With "inherited COUNT" it serves descriptor 3, and tells a TCP client its address.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

static char buffer[1 << 16];

static void serve(int client)
{
	struct sockaddr_in address = { };
	socklen_t len = sizeof(address);
	struct ucred peer = { };
	long total = 0, got;

	while ((got = read(client, buffer, sizeof(buffer))) > 0)
		total += got;
	if (!getpeername(client, (void *)&address, &len) && address.sin_family == AF_INET) {
		dprintf(client, "%s %ld", inet_ntoa(address.sin_addr), total);
		return;
	}
	len = sizeof(peer);
	getsockopt(client, SOL_SOCKET, SO_PEERCRED, &peer, &len);
	dprintf(client, "%u %ld", peer.uid, total);
}

int main(int argc, char **argv)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int is_stream = strcmp(argv[1], "dgram"), fd = 3;

	if (argc == 4) {
		fd = socket(AF_UNIX, is_stream ? SOCK_STREAM : SOCK_DGRAM, 0);
		snprintf(address.sun_path, sizeof(address.sun_path), "%s", argv[2]);
		if (bind(fd, (void *)&address, sizeof(address)) || chmod(argv[2], 0666) ||
		    (is_stream && listen(fd, 8)))
			return perror(argv[2]), 1;
	}
	dprintf(1, "listening\n");
	for (int left = atoi(argv[argc - 1]); left; left--) {
		if (is_stream) {
			int client = accept(fd, NULL, NULL);

			serve(client);
			close(client);
		} else {
			dprintf(1, "%.*s\n", (int)recv(fd, buffer, sizeof(buffer), 0), buffer);
		}
	}
	return 0;
}
