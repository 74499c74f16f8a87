// Serves port 7000, one client at a time. For each line "COUNT" it writes that many lines, each with
// a call of its own. Line N is N % 7 * N % 900 dots and then N.
#include <err.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void)
{
	struct sockaddr_in6 any = { .sin6_family = AF_INET6, .sin6_port = htons(7000) };
	int server = socket(AF_INET6, SOCK_STREAM, 0), on = 1, count;

	if (setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) ||
	    bind(server, (void *)&any, sizeof(any)) || listen(server, 1))
		err(1, "listen");
	puts("ready");
	fflush(stdout);
	for (FILE *client; (client = fdopen(accept(server, NULL, NULL), "r")); fclose(client))
		while (fscanf(client, "%d", &count) == 1)
			for (int number = 0; number < count; number++) {
				char line[1000];
				int len = number % 7 * number % 900;

				memset(line, '.', len);
				len += sprintf(line + len, "%d\n", number);
				if (write(fileno(client), line, len) != len)
					err(1, "write");
			}
	err(1, "accept");
}
