// Watches the files named, and prints the name of the file, the kind and the child of each event.
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

static const char *const kinds[] = {
	"ACCESS", "MODIFY", "ATTRIB", "CLOSE_WRITE", "CLOSE_NOWRITE", "OPEN", "MOVED_FROM", "MOVED_TO",
	"CREATE", "DELETE", "DELETE_SELF", "MOVE_SELF", "", "UNMOUNT", "OVERFLOW", "IGNORED",
};

int main(int argc, char **argv)
{
	_Alignas(struct inotify_event) char buffer[4096];
	int fd = inotify_init();
	ssize_t len;

	setlinebuf(stdout);
	for (int i = 1; i < argc; i++)
		if (inotify_add_watch(fd, argv[i], IN_ALL_EVENTS & ~(IN_ACCESS | IN_OPEN | IN_CLOSE_NOWRITE)) != i)
			err(1, "%s", argv[i]);
	puts("watching");
	while ((len = read(fd, buffer, sizeof(buffer))) > 0) {
		for (char *next = buffer; next < buffer + len;) {
			const struct inotify_event *event = (void *)next;

			printf("%s %s%s%s\n", basename(argv[event->wd]), kinds[ffs(event->mask) - 1],
			       event->len ? " " : "", event->len ? event->name : "");
			next += sizeof(*event) + event->len;
		}
	}
	return 1;
}
