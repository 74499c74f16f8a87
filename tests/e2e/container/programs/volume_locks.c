// `hold` keeps locks on /data/file until its input ends. `want` meets them from another container.
// `repeat` takes and drops some a thousand times, after a line of input.
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d", __LINE__))

static int file;

static int lock_byte(int command, short type, off_t byte)
{
	return fcntl(file, command, &(struct flock){.l_type = type, .l_start = byte, .l_len = 1});
}

static void interrupt(int signal)
{
	(void)signal;
}

// Two processes each wait for the other's byte. One is told so, and the other then gets its lock.
static void deadlock(void)
{
	struct flock found = {.l_type = F_RDLCK, .l_start = 11, .l_len = 1};
	int status, refused;
	pid_t child;

	CHECK(!lock_byte(F_SETLK, F_WRLCK, 10));
	CHECK((child = fork()) >= 0);
	if (!child) {
		CHECK(!lock_byte(F_SETLK, F_WRLCK, 11));
		raise(SIGSTOP);
		_exit(lock_byte(F_SETLKW, F_WRLCK, 10) ? errno : 0);
	}
	CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
	CHECK(!fcntl(file, F_GETLK, &found) && found.l_pid == child);
	kill(child, SIGCONT);
	refused = lock_byte(F_SETLKW, F_WRLCK, 11) ? errno : 0;
	CHECK(!lock_byte(F_SETLK, F_UNLCK, 10));
	CHECK(waitpid(child, &status, 0) == child);
	CHECK(refused + WEXITSTATUS(status) == EDEADLK);
}

static void want(void)
{
	struct flock found = {.l_type = F_RDLCK};

	CHECK(flock(file, LOCK_SH | LOCK_NB) && errno == EAGAIN);
	CHECK(lock_byte(F_SETLK, F_RDLCK, 5) && errno == EAGAIN);
	CHECK(lock_byte(F_OFD_SETLK, F_RDLCK, 5) && errno == EAGAIN);
	CHECK(!fcntl(file, F_GETLK, &found));
	CHECK(found.l_type == F_WRLCK && found.l_start == 5 && found.l_len == 1 && !found.l_pid);

	sigaction(SIGALRM, &(struct sigaction){.sa_handler = interrupt}, NULL);
	ualarm(100000, 100000);
	CHECK(flock(file, LOCK_EX) && errno == EINTR);
	CHECK(lock_byte(F_SETLKW, F_WRLCK, 5) && errno == EINTR);
	ualarm(0, 0);
	deadlock();

	puts("waiting");
	CHECK(!flock(file, LOCK_EX) && !lock_byte(F_SETLKW, F_WRLCK, 5));
}

static void repeat(void)
{
	puts("ready");
	CHECK(getchar() == '\n');
	for (int i = 0; i < 1000; i++) {
		CHECK(!lock_byte(F_SETLK, F_WRLCK, 5) && !flock(file, LOCK_EX));
		CHECK(!lock_byte(F_SETLK, F_UNLCK, 5) && !flock(file, LOCK_UN));
	}
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	CHECK(argc == 2 && (file = open("/data/file", O_RDWR)) >= 0);
	if (!strcmp(argv[1], "repeat"))
		repeat();
	if (!strcmp(argv[1], "want"))
		want();
	else
		CHECK(!flock(file, LOCK_EX) && !lock_byte(F_SETLK, F_WRLCK, 5));
	puts("locked");
	while (getchar() != EOF)
		;
	return 0;
}
