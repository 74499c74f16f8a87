/*
 * Runs a program's cases, each in a process of its own. With an argument, only
 * the case of that name; never the one that EXCEPT names. RING (0 or 3) and ABOM (on, eager or off) in the
 * environment say what to expect of the kernel.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define PAGE 4096
/* Enough calls for ABOM to warm up and patch a site, by a wide margin. */
#define HOT 3000

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

static inline _Noreturn void fail(int line, const char *condition)
{
	fprintf(stderr, "line %d: not true: %s (errno %d)\n", line, condition, errno);
	_exit(1);
}

static inline int setting_is(const char *name, const char *value)
{
	const char *actual = getenv(name);

	CHECK(actual);
	return !strcmp(actual, value);
}

static inline int ring(void)
{
	unsigned short cs;

	__asm__ volatile("mov %%cs, %0" : "=r"(cs));
	return cs & 3;
}

static inline int usual_ring(void)
{
	return setting_is("RING", "0") ? 0 : 3;
}

static inline int patching(void)
{
	return !setting_is("ABOM", "off");
}

static inline int is_patched(const void *site)
{
	return *(const volatile unsigned char *)site == 0xe9;
}

static inline double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static inline void *map(size_t len, int protection)
{
	void *memory = mmap(NULL, len, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

static inline void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags)
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags };

	CHECK(!sigaction(signal, &action, NULL));
}

#define HANDLER(name) \
	static void name(__attribute__((unused)) int signal, \
			 __attribute__((unused)) siginfo_t *info, \
			 __attribute__((unused)) void *context)
#define REGISTER(name) (((ucontext_t *)context)->uc_mcontext.gregs[REG_##name])
#define THREAD(name) static void *name(__attribute__((unused)) void *argument)

static inline pthread_t spawn(void *(*function)(void *), void *argument)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, function, argument));
	return thread;
}

static inline void alarm_every(long microseconds)
{
	struct itimerval timer = { { 0, microseconds }, { 0, microseconds } };

	CHECK(!setitimer(ITIMER_REAL, &timer, NULL));
}

static inline void pin_to(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	CHECK(!sched_setaffinity(0, sizeof(set), &set));
}

static inline int status_of(pid_t child)
{
	int status;

	CHECK(child > 0 && waitpid(child, &status, __WALL) == child);
	return status;
}

static inline int status_after(void (*function)(void))
{
	pid_t child = fork();

	if (!child) {
		function();
		_exit(0);
	}
	return status_of(child);
}

static inline int killed_by(int status, int signal)
{
	return WIFSIGNALED(status) && WTERMSIG(status) == signal;
}

struct test_case {
	const char *name;
	void (*run)(void);
};

#define CASE(name) { #name, name }

#define MAIN(...) \
	int main(int argc, char **argv) \
	{ \
		static const struct test_case cases[] = { __VA_ARGS__, { 0 } }; \
		return run_cases(cases, argc > 1 ? argv[1] : NULL); \
	}

static inline int run_cases(const struct test_case *cases, const char *only)
{
	const char *except = getenv("EXCEPT");
	int ran = 0, failed = 0;

	CHECK(ring() == usual_ring());
	for (; cases->name; cases++) {
		int status;

		if ((only && strcmp(only, cases->name)) || (except && !strcmp(except, cases->name)))
			continue;
		status = status_after(cases->run);
		printf("%s: %s (status %#x)\n", cases->name, status ? "FAILED" : "ok", status);
		fflush(stdout);
		ran++;
		failed += status != 0;
	}
	return failed || !ran;
}
