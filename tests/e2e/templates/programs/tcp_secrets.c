/*
 * Prints two values that depend only on the kernel's secrets: which listener the hash of each of
 * 32 connections selects, and the offset of a connection's TCP timestamps, in seconds.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define LISTENERS 16
#define SERVER_PORT 2000

static struct sockaddr_in loopback(int port)
{
	return (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };
}

static int bound_to(int port)
{
	struct sockaddr_in address = loopback(port);
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	if (setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &on, sizeof(on)) ||
	    bind(fd, (struct sockaddr *)&address, sizeof(address)))
		err(1, "bind");
	return fd;
}

int main(void)
{
	struct sockaddr_in server = loopback(SERVER_PORT);
	struct pollfd listeners[LISTENERS];
	unsigned int stamp;
	socklen_t len = sizeof(stamp);
	struct timespec now;
	int client = -1;

	for (int i = 0; i < LISTENERS; i++) {
		listeners[i] = (struct pollfd){ bound_to(SERVER_PORT), POLLIN, 0 };
		if (listen(listeners[i].fd, 1))
			err(1, "listen");
	}
	for (int port = 3000; port < 3032; port++) {
		client = bound_to(port);
		if (connect(client, (struct sockaddr *)&server, sizeof(server)) ||
		    poll(listeners, LISTENERS, -1) != 1)
			err(1, "connect");
		for (int i = 0; i < LISTENERS; i++)
			if (listeners[i].revents && accept(listeners[i].fd, NULL, NULL) >= 0)
				printf("%x", i);
	}
	if (getsockopt(client, IPPROTO_TCP, TCP_TIMESTAMP, &stamp, &len))
		err(1, "TCP_TIMESTAMP");
	clock_gettime(CLOCK_MONOTONIC, &now);
	printf("\n%u\n", (stamp - (unsigned int)(now.tv_sec * 1000 + now.tv_nsec / 1000000)) / 1000);
	return 0;
}
