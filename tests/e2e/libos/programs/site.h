/* System call sites whose bytes the cases know. */

/*
 * Defines long NAME(a, b, c, number), whose SYSCALL lies at NAME_site and is
 * followed by the instructions in AFTER, which must return.
 */
#define SITE(name, after) \
	long name(long a, long b, long c, long number); \
	extern unsigned char name##_site[]; \
	__asm__(".text\n.balign 64\n" #name ": mov %rcx, %rax\n" #name "_site: syscall\n" after "\n")

typedef long site_function(long a, long b, long c, long number);

/* Makes a site hot, and checks that it is patched exactly if it should be. */
static inline void heat(site_function *call, const void *site)
{
	long parent = getppid();

	for (int i = 0; i < HOT; i++)
		CHECK(call(0, 0, 0, SYS_getppid) == parent);
	CHECK(is_patched(site) == patching());
}

#define HEAT(name) heat(name, name##_site)
