// Maps FILE as a program's code is mapped. Each of its 8-byte words holds its own offset.
// `use` does with the mapping all that needs a page of the guest's own. `serve` obeys lines.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096L
#define SIZE (256 * PAGE)
#define CHECK(what) ((what) || (printf("line %d: %s: %m\n", __LINE__, #what), exit(1), 0))

static char *code;
static sigjmp_buf faulted;
static char *volatile fault_address;

static void on_bus_error(int number, siginfo_t *info, void *context)
{
	(void)number, (void)context;
	fault_address = info->si_addr;
	siglongjmp(faulted, 1);
}

static long word(long offset)
{
	return *(volatile long *)(code + offset);
}

// The page is first touched, so that it has an entry.
static char *touched(long page)
{
	CHECK(word(page * PAGE) == page * PAGE);
	return code + page * PAGE;
}

static int is_beyond_the_end(long offset)
{
	if (sigsetjmp(faulted, 1))
		return CHECK(fault_address == code + offset);
	word(offset);
	return 0;
}

static void lend_pages(void)
{
	int ends[2], memory = open("/proc/self/mem", O_RDWR);
	long found = 0, mark = -1;
	struct iovec here = { &found, 8 }, there = { touched(1), 8 };

	CHECK(pipe(ends) == 0 && vmsplice(ends[1], &there, 1, 0) == 8);
	CHECK(read(ends[0], &found, 8) == 8 && found == PAGE);
	there.iov_base = touched(2);
	CHECK(process_vm_readv(getpid(), &here, 1, &there, 1, 0) == 8 && found == 2 * PAGE);
	CHECK(pread(memory, &found, 8, (long)touched(3)) == 8 && found == 3 * PAGE);
	CHECK(syscall(SYS_futex, touched(4), FUTEX_WAIT, 0, NULL) == -1 && errno == EAGAIN);
	CHECK(mlock(touched(5), PAGE) == 0 && munlock(touched(5), PAGE) == 0);
	// As a debugger sets a breakpoint
	CHECK(pwrite(memory, &mark, 8, (long)touched(6)) == 8);
	CHECK(word(6 * PAGE) == mark && word(6 * PAGE + 8) == 6 * PAGE + 8);
}

static void change_copies(void)
{
	char *elsewhere = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int status;

	CHECK(mprotect(code, SIZE, PROT_READ | PROT_WRITE) == 0);
	*(long *)touched(7) = -7;
	*(long *)(code + 200 * PAGE) = -200;
	code = mremap(code, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere);
	if (!fork()) {
		*(long *)touched(8) = -8;
		_exit(word(7 * PAGE) != -7 || word(8 * PAGE + 8) != 8 * PAGE + 8);
	}
	CHECK(wait(&status) > 0 && status == 0 && touched(8));
	CHECK(word(200 * PAGE) == -200 && word(201 * PAGE - 8) == 201 * PAGE - 8);
	CHECK(madvise(code, SIZE, MADV_DONTNEED) == 0 && touched(7) && touched(200));
}

static int map(const char *path)
{
	int file = open(path, O_RDONLY);

	code = mmap(NULL, SIZE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
	return CHECK(code != MAP_FAILED && close(file) == 0);
}

static void change_the_file(const char *path)
{
	long mark = -9;
	int file;

	CHECK(touched(250) && truncate(path, 250 * PAGE) == 0 && is_beyond_the_end(250 * PAGE));
	CHECK(map(path) && touched(9) && (file = open(path, O_WRONLY)) >= 0);
	for (; mark > -100; mark--)
		CHECK(pwrite(file, &mark, 8, 9 * PAGE) == 8 && word(9 * PAGE) == mark);
	CHECK(close(file) == 0 && map(path) && word(9 * PAGE) == mark + 1);
}

static const char *change(long offset)
{
	CHECK(mprotect(code, SIZE, PROT_READ | PROT_WRITE) == 0);
	if (sigsetjmp(faulted, 1))
		return "SIGBUS";
	*(volatile char *)(code + offset) = 1;
	return "changed";
}

static void on_timer(int number)
{
	siglongjmp(faulted, number);
}

// At one instruction, for 3 s of its own time
static const char *spin(void)
{
	if (sigsetjmp(faulted, 1))
		return "spun";
	signal(SIGPROF, on_timer);
	CHECK(setitimer(ITIMER_PROF, &(struct itimerval){ .it_value.tv_sec = 3 }, NULL) == 0);
	for (;;)
		;
}

static void serve(void)
{
	char verb[16];
	long offset;
	int ends[2];

	CHECK(pipe(ends) == 0);
	while (scanf("%15s %ld", verb, &offset) == 2) {
		if (!strcmp(verb, "send"))
			puts(write(ends[1], code + offset, 8) == 8 ? "sent" : strerrorname_np(errno));
		else if (!strcmp(verb, "change"))
			puts(change(offset));
		else if (!strcmp(verb, "spin"))
			puts(spin());
		else if (is_beyond_the_end(offset))
			puts("SIGBUS");
		else
			printf("%ld\n", word(offset));
		fflush(stdout);
	}
}

int main(int count, char **words)
{
	struct sigaction action = { .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO };

	CHECK(count == 3 && sigaction(SIGBUS, &action, NULL) == 0 && map(words[2]));
	if (!strcmp(words[1], "serve")) {
		serve();
		return 0;
	}
	lend_pages();
	change_copies();
	change_the_file(words[2]);
	return puts("done") < 0;
}
