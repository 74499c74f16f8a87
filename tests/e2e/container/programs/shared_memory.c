// Obeys lines of a verb and two numbers, on a shared mapping of DIRECTORY/memory. Offsets count words.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

// Far more than the file has, as a database maps it.
#define SIZE (256L << 30)
#define CHECK(what) ((what) || (err(1, "line %d", __LINE__), 0))

static atomic_long *words;
static int file, ends[2];
static sigjmp_buf faulted;

static void on_bus_error(int number)
{
	siglongjmp(faulted, number);
}

static long word_of(int descriptor, long index)
{
	long value = -1;

	CHECK(pread(descriptor, &value, 8, index * 8) >= 0);
	return value;
}

static long from_pipe(long sent)
{
	long value = -1;

	CHECK(sent < 0 || read(ends[0], &value, 8) == 8);
	return value;
}

static long count(atomic_long *word, long times)
{
	for (long i = 0; i < times; i++)
		++*word;
	return times;
}

static void await(long index, long value)
{
	while (words[index] < value)
		sched_yield();
}

// Each turn appends to a log and makes a file, and then tells the other side through memory alone.
static long play(long side, long turns)
{
	int log = open("log", O_RDWR | O_CREAT, 0644);
	struct stat status;
	char name[32];

	for (long turn = side; turn < turns; turn += 2) {
		sprintf(name, "%ld", turn - 1);
		// So that it is cached as missing, if it is.
		access(name, F_OK);
		await(0, turn);
		if ((turn && (turn % 4 < 2 ? word_of(log, turn - 1) != turn : unlink(name) != 0)) ||
		    fstat(log, &status) || status.st_size != turn * 8) {
			// The other side must not wait.
			words[0] = turns;
			return turn;
		}
		sprintf(name, "%ld", turn);
		CHECK(close(creat(name, 0644)) == 0);
		CHECK(pwrite(log, &(long){ turn + 1 }, 8, turn * 8) == 8);
		words[0] = turn + 1;
	}
	return turns;
}

// The sides wake each other with two semaphores, and so with futexes.
static long relay(long side, long turns)
{
	sem_t *semaphores = (sem_t *)(words + 64);

	for (long turn = 0; turn < turns; turn++) {
		CHECK(sem_wait(semaphores + side) == 0);
		CHECK(words[0]++ == 2 * turn + side);
		// Lets the other side fall asleep.
		usleep(20000);
		CHECK(sem_post(semaphores + !side) == 0);
	}
	return turns;
}

static long relay_with_child(long turns)
{
	int status;

	if (!fork())
		_exit(relay(1, turns) != turns);
	relay(0, turns);
	return wait(&status) > 0 && status == 0 ? turns : -1;
}

static long obey(const char *verb, long index, long value)
{
#define IS(name) !strcmp(verb, name)
	atomic_long *word = words + index;
	sem_t *semaphores = (sem_t *)(words + 64);

	if (IS("map"))
		return CHECK((words = mmap(NULL, SIZE, PROT_READ | (index ? PROT_WRITE : 0),
					   MAP_SHARED, file, 0)) != MAP_FAILED);
	if (IS("unmap"))
		return munmap(words, SIZE);
	if (IS("load"))
		return *word;
	if (IS("store"))
		return *word = value;
	if (IS("count"))
		return count(word, value);
	if (IS("read"))
		return word_of(file, index);
	if (IS("write"))
		return pwrite(file, &value, 8, index * 8) == 8 ? *word : -1;
	if (IS("sendfile"))
		return from_pipe(sendfile(ends[1], file, &(off_t){ index * 8 }, 8));
	if (IS("copy"))
		return from_pipe(write(ends[1], word, 8));
	if (IS("pin"))
		return from_pipe(vmsplice(ends[1], &(struct iovec){ word, 8 }, 1, 0));
	if (IS("private"))
		return ((long *)mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE, file, 0))[index];
	if (IS("mlock"))
		return mlock(word, 8);
	// FUTEX_WAKE_OP stores from inside the kernel, where it cannot sleep.
	if (IS("futex-store"))
		return syscall(SYS_futex, word, FUTEX_WAKE_OP, 0, 0, word,
			       FUTEX_OP(FUTEX_OP_SET, value, FUTEX_OP_CMP_EQ, 0));
	if (IS("truncate"))
		return ftruncate(file, index * 8);
	if (IS("sync"))
		return msync(words, 4096, MS_SYNC);
	if (IS("lock"))
		return flock(file, index ? LOCK_EX : LOCK_UN);
	if (IS("date"))
		return futimens(file, (struct timespec[]){ { index, 0 }, { index, 0 } });
	if (IS("play"))
		return play(index, value);
	if (IS("semaphores"))
		return sem_init(semaphores, 1, 1) | sem_init(semaphores + 1, 1, 0);
	if (IS("relay"))
		return index < 2 ? relay(index, value) : relay_with_child(value);
	errx(2, "no verb %s", verb);
}

int main(int argc, char **argv)
{
	static char line[99], verb[99];
	static long index, value;

	CHECK(argc == 2 && chdir(argv[1]) == 0 && pipe(ends) == 0);
	file = open("memory", O_RDWR);
	CHECK(file >= 0 || (file = open("memory", O_RDONLY)) >= 0);
	signal(SIGBUS, on_bus_error);
	if (sigsetjmp(faulted, 1))
		dprintf(1, "SIGBUS\n");
	while (fgets(line, sizeof(line), stdin) && sscanf(line, "%s %ld %ld", verb, &index, &value))
		dprintf(1, "%ld\n", obey(verb, index, value));
	return 0;
}
