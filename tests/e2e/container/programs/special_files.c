// Leaves the whiteout "old" in the working directory, and tries a trusted attribute.
#define _GNU_SOURCE
#include <dirent.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d", __LINE__))

int main(void)
{
	struct dirent **entries;
	char text[64];

	CHECK(!close(creat("old", 0644)));
	CHECK(!renameat2(AT_FDCWD, "old", AT_FDCWD, "new", RENAME_WHITEOUT));
	CHECK(scandir("d", &entries, NULL, alphasort) == 3 && entries[2]->d_type != DT_REG);

	CHECK(!setxattr("d", "trusted.overlay.opaque", "y", 1, 0));
	CHECK(getxattr("d", "trusted.overlay.opaque", text, sizeof(text)) == 1 && text[0] == 'y');
	CHECK(listxattr("d", NULL, 0) == 23 && listxattr("d", text, sizeof(text)) == 23);
	CHECK(!strcmp(text, "trusted.overlay.opaque"));
	CHECK(!setuid(1000) && listxattr("d", text, sizeof(text)) == 0);
	return 0;
}
