/* At each line of input, gives a file an ACL. Unlike setfacl, it does not look at the file first. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>

static const struct {
	struct posix_acl_xattr_header header;
	struct posix_acl_xattr_entry entries[3];
} acl = {
	{ POSIX_ACL_XATTR_VERSION },
	{ { ACL_USER_OBJ, ACL_READ, 0 }, { ACL_GROUP_OBJ, 0, 0 }, { ACL_OTHER, 0, 0 } },
};

int main(int argc, char **argv)
{
	while (argc == 2 && getchar() == '\n') {
		int failed = setxattr(argv[1], "system.posix_acl_access", &acl, sizeof(acl), 0);

		puts(failed ? strerrorname_np(errno) : "set");
		fflush(stdout);
	}
	return 0;
}
