// Checks file operations in each directory named. It leaves a file "mapped", written only through
// a mapping that is never synced.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "%s: %s (%m)\n", __func__, #condition); \
			exit(1); \
		} \
	} while (0)

static int create(const char *name, const char *text)
{
	int fd = open(name, O_RDWR | O_CREAT | O_EXCL, 0644);

	CHECK(fd >= 0);
	CHECK(write(fd, text, strlen(text)) == (ssize_t)strlen(text));
	return fd;
}

static int holds(int fd, const char *text)
{
	char buffer[64] = "";

	return pread(fd, buffer, sizeof(buffer) - 1, 0) >= 0 && !strcmp(buffer, text);
}

static void await_success(pid_t child)
{
	int status = -1;

	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void extended_attributes(void)
{
	char value[16] = "";

	close(create("tagged", ""));
	// tmpfs takes user attributes only since Linux 6.6.
	if (setxattr("tagged", "user.colour", "red", 3, XATTR_CREATE) && errno == ENOTSUP) {
		dprintf(1, "no xattrs\n");
		return;
	}
	CHECK(setxattr("tagged", "user.colour", "red", 3, XATTR_CREATE) && errno == EEXIST);
	CHECK(getxattr("tagged", "user.colour", value, sizeof(value)) == 3 && !strcmp(value, "red"));
	CHECK(listxattr("tagged", NULL, 0) >= (ssize_t)sizeof("user.colour"));
	CHECK(!removexattr("tagged", "user.colour"));
	CHECK(getxattr("tagged", "user.colour", value, sizeof(value)) < 0 && errno == ENODATA);
}

static void shared_mapping(void)
{
	int fd = create("mapped", "......");
	char *map = mmap(NULL, 6, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	pid_t child;

	CHECK(map != MAP_FAILED);
	child = fork();
	if (!child) {
		memcpy(map, "ab", 2);
		_exit(0);
	}
	await_success(child);
	CHECK(holds(fd, "ab...."));
	CHECK(pwrite(fd, "cd", 2, 2) == 2 && !memcmp(map, "abcd..", 6));
	close(fd);
	memcpy(map + 4, "ef", 2);
}

static void locks(void)
{
	struct flock range = { .l_type = F_WRLCK, .l_len = 10 };
	int fd = create("locked", "");
	pid_t child;

	CHECK(!flock(fd, LOCK_EX) && !fcntl(fd, F_SETLK, &range));
	child = fork();
	if (!child) {
		int own = open("locked", O_RDWR);

		CHECK(own >= 0);
		CHECK(flock(own, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK);
		CHECK(!fcntl(own, F_GETLK, &range) && range.l_pid == getppid());
		range.l_start = 10;
		CHECK(!fcntl(own, F_SETLK, &range));
		_exit(0);
	}
	await_success(child);
	close(fd);
}

static void hard_links(void)
{
	int fd = create("first", "one");
	struct stat first, second;

	CHECK(!link("first", "second"));
	CHECK(pwrite(fd, "more", 4, 3) == 4);
	CHECK(!stat("first", &first) && !stat("second", &second));
	CHECK(first.st_ino == second.st_ino && second.st_nlink == 2 && second.st_size == 7);
	close(fd);
}

static void fifo(void)
{
	char byte = 0;
	int fd;

	CHECK(!mkfifo("fifo", 0600));
	fd = open("fifo", O_RDWR);
	CHECK(fd >= 0);
	CHECK(write(fd, "f", 1) == 1 && read(fd, &byte, 1) == 1 && byte == 'f');
	close(fd);
}

static void unix_socket(void)
{
	struct sockaddr_un address = { AF_UNIX, "socket" };
	int server = socket(AF_UNIX, SOCK_DGRAM, 0), client = socket(AF_UNIX, SOCK_DGRAM, 0);
	char byte = 0;

	CHECK(server >= 0 && client >= 0);
	CHECK(!bind(server, (void *)&address, sizeof(address)));
	// Long enough for a cached name to be looked up again.
	usleep(1200000);
	CHECK(sendto(client, "s", 1, 0, (void *)&address, sizeof(address)) == 1);
	CHECK(recv(server, &byte, 1, 0) == 1 && byte == 's');
	close(server);
	close(client);
}

static void sparse_file(void)
{
	const off_t far = 5LL << 30;
	int fd = create("sparse", "");
	struct stat file;

	CHECK(pwrite(fd, "x", 1, far) == 1);
	CHECK(!fstat(fd, &file) && file.st_size == far + 1 && file.st_blocks < 8192);
	CHECK(lseek(fd, 0, SEEK_DATA) == far);
	CHECK(!fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, far, 1 << 21));
	CHECK(lseek(fd, 0, SEEK_DATA) < 0 && errno == ENXIO);
	close(fd);
}

static void rename_over_an_open_file(void)
{
	int old = create("name", "old"), new;
	struct stat file;

	close(create("other", "new"));
	CHECK(renameat2(AT_FDCWD, "other", AT_FDCWD, "name", RENAME_NOREPLACE) && errno == EEXIST);
	CHECK(!rename("other", "name"));
	new = open("name", O_RDONLY);
	CHECK(new >= 0);
	CHECK(holds(old, "old") && holds(new, "new"));
	CHECK(!fchmod(old, 0600) && !ftruncate(old, 1));
	CHECK(!fstat(old, &file) && file.st_nlink == 0 && file.st_size == 1);
	close(old);
	close(new);
}

static void owners_modes_and_times(void)
{
	const struct timespec times[2] = { { 1, 2 }, { 5000000000, 4 } };
	int fd = create("owned", "");
	struct stat file;

	CHECK(!fchmod(fd, 04755) && !fchown(fd, 12, 34) && !futimens(fd, times));
	CHECK(!fstat(fd, &file) && file.st_uid == 12 && file.st_gid == 34);
	CHECK((file.st_mode & 07777) == 0755);
	CHECK(file.st_mtim.tv_sec == times[1].tv_sec && file.st_mtim.tv_nsec == 4);
	close(fd);

	CHECK(!mkdir("group", 0777) && !chown("group", 0, 56) && !chmod("group", 02777));
	CHECK(!mkdir("group/below", 0777) && !stat("group/below", &file));
	CHECK(file.st_gid == 56 && (file.st_mode & 07777) == 02755);
}

// It is made by right of a supplementary group, which the request carries apart.
static void temporary_file(void)
{
	const gid_t group = 78;
	struct stat file;
	pid_t child;

	CHECK(!mkdir("shared", 0) && !chown("shared", 0, group) && !chmod("shared", 0770));
	CHECK(!chmod(".", 0755));
	child = fork();
	if (!child) {
		char path[32];
		int fd;

		CHECK(!setgroups(1, &group) && !setgid(34) && !setuid(12));
		CHECK(!prctl(PR_SET_DUMPABLE, 1));
		fd = open("shared", O_TMPFILE | O_RDWR, 0666);
		CHECK(fd >= 0 && write(fd, "text", 4) == 4 && !fstat(fd, &file) && !file.st_nlink);
		snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
		CHECK(!linkat(AT_FDCWD, path, AT_FDCWD, "shared/named", AT_SYMLINK_FOLLOW));
		exit(0);
	}
	await_success(child);
	CHECK(!stat("shared/named", &file) && file.st_nlink == 1 && file.st_size == 4);
	CHECK(file.st_uid == 12 && file.st_gid == 34 && (file.st_mode & 07777) == 0644);
}

int main(int argc, char **argv)
{
	for (int i = 1; i < argc; i++) {
		CHECK(!chdir(argv[i]));
		extended_attributes();
		locks();
		hard_links();
		fifo();
		unix_socket();
		sparse_file();
		rename_over_an_open_file();
		owners_modes_and_times();
		temporary_file();
		shared_mapping();
	}
	return 0;
}
