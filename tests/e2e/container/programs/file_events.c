// Watches the directory named, and prints the name of each file that is written there, up to "last".
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	_Alignas(struct inotify_event) char buffer[4096];
	int fd = inotify_init();
	ssize_t len;

	setlinebuf(stdout);
	if (argc != 2 || inotify_add_watch(fd, argv[1], IN_CLOSE_WRITE) < 0)
		return 1;
	puts("watching");
	while ((len = read(fd, buffer, sizeof(buffer))) > 0) {
		for (char *next = buffer; next < buffer + len;) {
			const struct inotify_event *event = (void *)next;

			puts(event->name);
			if (!strcmp(event->name, "last"))
				return 0;
			next += sizeof(*event) + event->len;
		}
	}
	return 1;
}
