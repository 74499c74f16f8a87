/* Processes and threads come and go through patched sites. Built with each C library. */
#include "cases.h"
#include "site.h"

SITE(call, "cmp $-4096, %rax; ret");

static void fork_returns_twice(void)
{
	HEAT(call);
	for (int i = 0; i < 10; i++) {
		long child = call(0, 0, 0, SYS_fork);

		if (!child) {
			HEAT(call);
			_exit(i);
		}
		CHECK(status_of(child) == i << 8);
	}
}

static void clone3_returns_twice(void)
{
	uint64_t arguments[8] = { [4] = SIGCHLD };
	long child;

	HEAT(call);
	child = call((long)arguments, sizeof(arguments), 0, SYS_clone3);
	if (!child)
		_exit(7);
	CHECK(status_of(child) == 7 << 8);
}

static __attribute__((noinline)) pid_t vfork_and_use_the_stack(void)
{
	pid_t child = vfork();

	if (!child)
		_exit(getppid() == 0);
	return child;
}

static void vfork_shares_the_stack(void)
{
	for (int i = 0; i < 150; i++)
		CHECK(status_of(vfork_and_use_the_stack()) == 0);
}

static void exec_from_a_patched_site(void)
{
	const char *arguments[] = { "sh", "-c", "exit 0", NULL };

	HEAT(call);
	call((long)"/bin/sh", (long)arguments, 0, SYS_execve);
	CHECK(!"executed");
}

static int finished;

THREAD(finish)
{
	__atomic_add_fetch(&finished, 1, __ATOMIC_SEQ_CST);
	return NULL;
}

/* musl's detached threads unmap their own stack, and then make one more call. */
static void detached_threads_exit(void)
{
	for (int i = 1; i <= 150; i++) {
		CHECK(!pthread_detach(spawn(finish, NULL)));
		while (__atomic_load_n(&finished, __ATOMIC_SEQ_CST) < i)
			sched_yield();
	}
}

static int pipe_ends[2];

static void clean_up(void *argument)
{
	finish(argument);
}

THREAD(read_for_ever)
{
	char byte;

	pthread_cleanup_push(clean_up, NULL);
	while (read(pipe_ends[0], &byte, 1) == 1)
		;
	pthread_cleanup_pop(0);
	return NULL;
}

/* musl decides by the interrupted address, and glibc unwinds from it. */
static void blocked_threads_are_cancelled(void)
{
	static char bytes[HOT];

	CHECK(!pipe(pipe_ends));
	for (int i = 1; i <= 10; i++) {
		pthread_t thread = spawn(read_for_ever, NULL);
		void *result;

		CHECK(write(pipe_ends[1], bytes, sizeof(bytes)) == sizeof(bytes));
		usleep(i * 5000);
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
		CHECK(result == PTHREAD_CANCELED && finished == i);
	}
}

static void memory_is_copied_on_write(void)
{
	static volatile int value = 1;
	pid_t child = fork();

	if (!child) {
		value = 2;
		_exit(0);
	}
	CHECK(status_of(child) == 0 && value == 1);
}

MAIN(CASE(fork_returns_twice), CASE(clone3_returns_twice), CASE(vfork_shares_the_stack),
     CASE(exec_from_a_patched_site), CASE(detached_threads_exit),
     CASE(blocked_threads_are_cancelled), CASE(memory_is_copied_on_write))
