/* An HTTP server for the function host. Usage: function [MIB_TO_FILL] */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

static int visits;

/* Counts in memory and in a file, and shows what must differ from one clone to the next. */
static void visit(char *out, size_t room)
{
	unsigned long random = 0;
	char host[65] = "";
	int file = open("/visits", O_WRONLY | O_CREAT | O_APPEND, 0644);

	if (file < 0 || write(file, "x", 1) != 1 || fsync(file) ||
	    getrandom(&random, sizeof(random), 0) < 0 || gethostname(host, 64))
		abort();
	snprintf(out, room, "%d %ld %lx %s %ld", ++visits, lseek(file, 0, SEEK_END), random, host,
		 time(NULL));
	close(file);
}

/* Passes on what a TCP server says. */
static void call(const char *target, char *out, size_t room)
{
	struct sockaddr_in peer = { .sin_family = AF_INET, .sin_port = htons(80) };
	int line = socket(AF_INET, SOCK_STREAM, 0);

	if (line < 0)
		abort();
	peer.sin_addr.s_addr = inet_addr(target);
	if (connect(line, (void *)&peer, sizeof(peer)) || read(line, out, room - 1) < 0)
		strcpy(out, "unreachable");
	close(line);
}

/* Leaves the text in a shared mapping of a volume's file. */
static void store(const char *text)
{
	int file = open("/volume/mapped", O_RDWR);
	char *page;

	if (file < 0)
		abort();
	page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	close(file);
	memcpy(page, text, strlen(text));
}

static long skip(FILE *in, long length)
{
	long count = 0;

	while (count < length && getc_unlocked(in) != EOF)
		count++;
	return count;
}

/* Returns the length of the body. */
static long read_rest(FILE *in)
{
	char line[256];
	long length = 0, chunk;
	int chunked = 0;

	while (fgets(line, sizeof(line), in) && line[0] != '\r') {
		sscanf(line, "content-length: %ld", &length);
		chunked |= !strncmp(line, "transfer-encoding:", 18);
	}
	if (!chunked)
		return skip(in, length);
	while (fgets(line, sizeof(line), in) && (chunk = strtol(line, NULL, 16)))
		length += skip(in, chunk + 2) - 2;
	skip(in, 2);
	return length;
}

static void *serve(void *argument)
{
	int client = (long)argument;
	FILE *in = fdopen(client, "r");
	char line[256], verb[32], rest[128];

	while (in && fgets(line, sizeof(line), in)) {
		char body[256] = "";
		long length = read_rest(in);

		verb[0] = rest[0] = 0;
		sscanf(line, "%*s /%31[a-z]/%127s", verb, rest);
		if (!strcmp(verb, "echo")) {
			strcpy(body, rest);
		} else if (!strcmp(verb, "visit")) {
			visit(body, sizeof(body));
		} else if (!strcmp(verb, "call")) {
			call(rest, body, sizeof(body));
		} else if (!strcmp(verb, "length")) {
			sprintf(body, "%ld", length);
		} else if (!strcmp(verb, "sleep")) {
			dprintf(2, "sleeping %s\n", rest);
			sleep(atoi(rest));
		} else if (!strcmp(verb, "store")) {
			store(rest);
		} else if (!strcmp(verb, "stream")) {
			dprintf(client, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
					"6\r\nfirst\n\r\n");
			pause();
		} else if (!strcmp(verb, "socket")) {
			dprintf(client, "HTTP/1.1 101 -\r\nConnection: upgrade\r\n"
					"Upgrade: websocket\r\n\r\n");
			while (fgets(line, sizeof(line), in))
				dprintf(client, "got %s", line);
			break;
		} else if (!strcmp(verb, "file")) {
			int file = open(rest, O_RDONLY);

			if (file < 0 || read(file, body, sizeof(body) - 1) < 0)
				abort();
			close(file);
		} else if (!strcmp(verb, "crash")) {
			dprintf(client, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf");
			_exit(3);
		}
		dprintf(client, "HTTP/1.1 200 OK\r\nContent-Length: %zu\r\n\r\n%s", strlen(body), body);
	}
	if (in)
		fclose(in);
	return NULL;
}

int main(int count, char **arguments)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(8080) };
	size_t size = (count > 1 ? atol(arguments[1]) << 20 : 0) + 1;
	char *ballast = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	pthread_t thread;

	signal(SIGPIPE, SIG_IGN);
	for (size_t place = 0; place < size; place += 4096)
		ballast[place] = 1;
	if (listener < 0 || bind(listener, (void *)&address, sizeof(address)) || listen(listener, 128))
		_exit(1);
	dprintf(1, "listening\n");
	for (;;) {
		long client = accept(listener, NULL, NULL);

		if (client < 0 || pthread_create(&thread, NULL, serve, (void *)client))
			_exit(1);
		pthread_detach(thread);
	}
}
