// Speaks FUSE to the host with none of the guest kernel's checks, and prints each outcome.
// It expects a read-only volume /ro with `file` in it, and a writable /rw with the device `null`
// and the symbolic link `link`. The argument is a host directory that is not in the container.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/fuse.h>
#include <sys/stat.h>

#include "machine.h"

static volatile struct queue *queue;
static struct fuse_in_header *request;
static struct fuse_out_header *reply;

// Sends a fixed part, then up to two names. Returns the name of the error.
static const char *call(uint32_t opcode, uint64_t node, const void *fixed, size_t size,
			const char *first, const char *second)
{
	char *end = mempcpy(request + 1, fixed, size);

	if (first)
		end = stpcpy(end, first) + 1;
	if (second)
		end = stpcpy(end, second) + 1;
	*request = (struct fuse_in_header){
		.len = end - (char *)request, .opcode = opcode, .nodeid = node};
	submit(queue, physical(request), request->len, physical(reply));
	return reply->error ? strerrorname_np(-reply->error) : "ok";
}

#define CALL(opcode, node, type, first, second, ...) \
	call(opcode, node, &(struct type){__VA_ARGS__}, sizeof(struct type), first, second)

static const char *named(uint32_t opcode, uint64_t node, const char *first, const char *second)
{
	return call(opcode, node, "", 0, first, second);
}

// The node or handle that the last reply begins with.
static uint64_t result(void)
{
	return reply->error ? 0 : *(uint64_t *)(reply + 1);
}

static uint64_t lookup(uint64_t parent, const char *name)
{
	named(FUSE_LOOKUP, parent, name, NULL);
	return result();
}

// The share holds a directory for each container of the VM.
static uint64_t container_root(void)
{
	char name[256] = "";
	uint64_t offset = 0, handle;

	CALL(FUSE_OPENDIR, FUSE_ROOT_ID, fuse_open_in, NULL, NULL, 0);
	handle = result();
	for (;;) {
		struct fuse_dirent *entry = (void *)(reply + 1);
		uint64_t node;

		CALL(FUSE_READDIR, FUSE_ROOT_ID, fuse_read_in, NULL, NULL, .fh = handle,
		     .offset = offset, .size = 1024);
		if (reply->len == sizeof(*reply))
			errx(1, "the share holds no container");
		offset = entry->off;
		snprintf(name, sizeof(name), "%.*s", (int)entry->namelen, entry->name);
		node = lookup(FUSE_ROOT_ID, name);
		if (node && lookup(node, "ro"))
			return node;
	}
}

static void show(const char *what, const char *outcome)
{
	printf("%s: %s\n", what, outcome);
}

static void change_read_only_files(uint64_t root, uint64_t rw)
{
	uint64_t ro = lookup(root, "ro"), file = lookup(ro, "file"), handle;

	show("open to read", CALL(FUSE_OPEN, file, fuse_open_in, NULL, NULL, .flags = O_RDONLY));
	handle = result();
	show("write to that", CALL(FUSE_WRITE, file, fuse_write_in, "x", NULL, .fh = handle, .size = 2));
	show("read past off_t", CALL(FUSE_READ, file, fuse_read_in, NULL, NULL, .fh = handle,
				     .offset = 1ull << 63, .size = 1));
	show("open to write", CALL(FUSE_OPEN, file, fuse_open_in, NULL, NULL, .flags = O_RDWR));
	show("open to empty", CALL(FUSE_OPEN, file, fuse_open_in, NULL, NULL, .flags = O_TRUNC));
	show("truncate", CALL(FUSE_SETATTR, file, fuse_setattr_in, NULL, NULL, .valid = FATTR_SIZE));
	show("chmod", CALL(FUSE_SETATTR, file, fuse_setattr_in, NULL, NULL, .valid = FATTR_MODE));
	show("unlink", named(FUSE_UNLINK, ro, "file", NULL));
	show("create", CALL(FUSE_CREATE, ro, fuse_create_in, "new", NULL, .flags = O_RDWR));
	show("create in the root", CALL(FUSE_MKDIR, root, fuse_mkdir_in, "new", NULL, 0));
	show("create in the share", CALL(FUSE_MKDIR, FUSE_ROOT_ID, fuse_mkdir_in, "new", NULL, 0));
	show("link into /rw", CALL(FUSE_LINK, rw, fuse_link_in, "new", NULL, .oldnodeid = file));
	show("move into /rw", CALL(FUSE_RENAME, ro, fuse_rename_in, "file", "new", .newdir = rw));
}

static void leave_the_volume(uint64_t rw, const char *outside)
{
	char path[512];

	snprintf(path, sizeof(path), "%s/new", outside);
	show("look up ..", named(FUSE_LOOKUP, FUSE_ROOT_ID, "..", NULL));
	show("absolute name", named(FUSE_SYMLINK, rw, path, "target"));
	show("relative name", CALL(FUSE_MKDIR, rw, fuse_mkdir_in, "../outside/new", NULL, 0));
	show("through a link", named(FUSE_LOOKUP, lookup(rw, "link"), "secret", NULL));
	show("make a device", CALL(FUSE_MKNOD, rw, fuse_mknod_in, "new", NULL, .mode = S_IFCHR | 0666,
				   .rdev = 0x103));
	show("open a device", CALL(FUSE_OPEN, lookup(rw, "null"), fuse_open_in, NULL, NULL, 0));
	show("unknown node", CALL(FUSE_GETATTR, -1, fuse_getattr_in, NULL, NULL, 0));
	show("unterminated name", call(FUSE_LOOKUP, rw, "abc", 3, NULL, NULL));
	show("unknown request", named(9999, rw, NULL, NULL));
}

int main(int argc, char **argv)
{
	uint64_t root, rw;

	// The kernel will be unable to read this program's file.
	if (argc != 2 || mlockall(MCL_CURRENT))
		err(1, "setting up");
	request = new_page();
	reply = new_page();
	queue = seize(FILE_SYSTEM);
	show("mount", CALL(FUSE_INIT, 0, fuse_init_in, NULL, NULL, .major = 7, .minor = 38));
	root = container_root();
	rw = lookup(root, "rw");
	change_read_only_files(root, rw);
	leave_the_volume(rw, argv[1]);
	puts("done");
	wait_for_end_of_input();
	submit(queue, -PAGE, 2 * PAGE, physical(reply));
	errx(1, "the device took a buffer outside memory");
}
