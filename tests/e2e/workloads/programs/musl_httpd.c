// build: musl-gcc -pthread
/* Serves /www on port 80, with a thread for each connection. Linked as Alpine's programs are. */
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int read_request(int client, char *request, size_t size)
{
	size_t length = 0;

	do {
		ssize_t count = read(client, request + length, size - 1 - length);

		if (count <= 0)
			return -1;
		length += count;
		request[length] = 0;
	} while (!strstr(request, "\r\n\r\n"));
	return 0;
}

static int send_file(int client, int file)
{
	char buffer[16384];
	struct stat status;
	ssize_t count;

	if (fstat(file, &status))
		return -1;
	if (dprintf(client, "HTTP/1.1 200 OK\r\nContent-Length: %lld\r\n\r\n",
		    (long long)status.st_size) < 0)
		return -1;
	while ((count = read(file, buffer, sizeof(buffer))) > 0)
		if (send(client, buffer, count, MSG_NOSIGNAL) != count)
			return -1;
	return count;
}

static void *serve(void *argument)
{
	int client = (intptr_t)argument, failed = 0;
	char request[1024], path[32];
	unsigned int number;

	while (!failed && !read_request(client, request, sizeof(request)) &&
	       sscanf(request, "GET /%u", &number) == 1) {
		int file;

		snprintf(path, sizeof(path), "/www/%u", number);
		file = open(path, O_RDONLY);
		if (file < 0)
			break;
		failed = send_file(client, file);
		close(file);
	}
	close(client);
	return NULL;
}

static void stop(int signal_number)
{
	_exit(128 + signal_number);
}

int main(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(80) };
	int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	signal(SIGTERM, stop);
	if (setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) ||
	    bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 128)) {
		perror("port 80");
		return 1;
	}
	for (;;) {
		int client = accept(listener, NULL, NULL);
		pthread_t thread;

		if (client < 0 || pthread_create(&thread, NULL, serve, (void *)(intptr_t)client)) {
			fputs("cannot take a connection\n", stderr);
			return 1;
		}
		pthread_detach(thread);
	}
}
