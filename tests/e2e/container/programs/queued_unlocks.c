// Locks files that it makes in /data. Each line of input is a command and a number:
//   make N     closes the last file, and makes the file N
//   repeat N   takes and drops a record lock N times, and then a flock
//   until N    repeats that until the file /dev/N exists, and then keeps the flock
//   shuffle N  makes random lock calls from the seed N, and prints /proc/locks in one line
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d", __LINE__))

static char path[32];
static int files[2] = {-1, -1};

static void reopen(int which)
{
	close(files[which]);
	CHECK((files[which] = open(path, O_RDWR | O_CREAT, 0644)) >= 0);
}

static void repeat(int count)
{
	for (int i = 0; i < count; i++)
		CHECK(!lockf(files[0], F_TLOCK, 1) && !lockf(files[0], F_ULOCK, 1));
	for (int i = 0; i < count; i++)
		CHECK(!flock(files[0], LOCK_EX | LOCK_NB) && !flock(files[0], LOCK_UN));
}

static void repeat_until(int number)
{
	char name[32];

	snprintf(name, sizeof(name), "/dev/%d", number);
	while (access(name, F_OK))
		repeat(100);
	CHECK(!flock(files[0], LOCK_EX | LOCK_NB));
}

// The owners are the process and each open file, the latter for record locks and for flock.
static void lock_at_random(int owner)
{
	static const short types[] = {F_WRLCK, F_RDLCK, F_UNLCK};
	static const int operations[] = {LOCK_EX, LOCK_SH, LOCK_UN};
	int file = files[owner % 2], type = rand() % 3, is_process = owner < 2;
	struct flock lock = {.l_type = types[type], .l_start = rand() % 2, .l_len = 1};

	if (owner >= 4) {
		CHECK(!flock(file, operations[type] | LOCK_NB) || errno == EAGAIN);
		return;
	}
	if (rand() % 6 == 0) {
		lock.l_start = rand() % 2 ? 0 : rand() % 12;
		lock.l_len = rand() % 3;
	}
	if (!fcntl(file, is_process ? F_SETLK : F_OFD_SETLK, &lock))
		return;
	// A holder that only the host knows of would have the PID 0.
	CHECK(errno == EAGAIN && !fcntl(file, is_process ? F_GETLK : F_OFD_GETLK, &lock));
	CHECK(lock.l_type != F_UNLCK && lock.l_pid);
}

static void shuffle(int seed)
{
	FILE *locks;
	int owner;

	srand(seed);
	owner = rand() % 6;
	for (int left = rand() % 24; left >= 0; left--) {
		int event = rand() % 50;

		if (event == 0)
			reopen(rand() % 2);
		else if (event == 1)
			CHECK(write(files[0], "x", 1) == 1);
		else if (event < 5)
			owner = rand() % 6;
		lock_at_random(owner);
	}
	CHECK(locks = fopen("/proc/locks", "r"));
	for (int byte; (byte = getc(locks)) != EOF;)
		putchar(byte == '\n' ? ';' : byte);
	fclose(locks);
}

int main(void)
{
	char command[8];
	int number;

	setlinebuf(stdout);
	while (scanf("%7s %d", command, &number) == 2) {
		if (!strcmp(command, "make")) {
			snprintf(path, sizeof(path), "/data/%d", number);
			reopen(0);
			reopen(1);
		} else if (!strcmp(command, "repeat")) {
			repeat(number);
		} else if (!strcmp(command, "until")) {
			repeat_until(number);
		} else {
			shuffle(number);
		}
		puts("");
	}
	return 0;
}
