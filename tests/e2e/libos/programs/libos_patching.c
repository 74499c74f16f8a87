/* ABOM patches what it can prove safe, and the program cannot tell. */
#include "cases.h"
#include "site.h"

SITE(compare, "cmp $-4096, %rax; ret");
SITE(just_return, "ret; nop; nop");
SITE(tiny, "nop; push %rax; pop %rax; ret");
SITE(branch, "test %eax, %eax; jns 1f; ud2; 1: ret");
SITE(jump, "jmp 1f; ud2; .skip 20; 1: ret");
SITE(relative, "add zero(%rip), %rax; ret; .data; zero: .quad 0; .text");
SITE(unmovable, "call 1f; 1: pop %rcx; ret");

static void shapes(void)
{
	HEAT(compare);
	HEAT(just_return);
	HEAT(tiny);
	HEAT(branch);
	HEAT(jump);
	HEAT(relative);
}

static void stays_unpatched(site_function *call, const void *site)
{
	for (int i = 0; i < HOT; i++)
		CHECK(call(0, 0, 0, SYS_getppid) == getppid());
	CHECK(!is_patched(site));
}

long split(long a, long b, long c, long number);
extern unsigned char split_site[];
__asm__(".text\n.balign 4096\n.skip 4090\n"
	"split: mov %rcx, %rax; split_site: syscall; cmp $0, %rax; ret");

static void unsafe_sites_are_left_alone(void)
{
	stays_unpatched(unmovable, unmovable_site);
	stays_unpatched(split, split_site);
}

static void short_processes_are_left_alone(void)
{
	for (int i = 0; i < 60; i++)
		compare(0, 0, 0, SYS_getppid);
	CHECK(is_patched(compare_site) == setting_is("ABOM", "eager"));
}

static long jump_to(const void *target, long rax)
{
	__asm__ volatile("sub $128, %%rsp; call *%1; add $128, %%rsp"
			 : "+a"(rax) : "r"(target) : "rcx", "r11", "cc", "memory");
	return rax;
}

SITE(counting, "inc %eax; dec %eax; ret");
SITE(before_neighbour, "ret; lea 5(%rax), %eax; ret");

static void jumps_into_the_middle(void)
{
	HEAT(counting);
	CHECK(jump_to(counting_site + 2, 10) == 10 && jump_to(counting_site + 4, 10) == 9);
	CHECK(jump_to(counting_site, SYS_getpid) == getpid());
	CHECK(is_patched(counting_site) == patching());

	HEAT(before_neighbour);
	CHECK(jump_to(before_neighbour_site + 2, 10) == 10);
	CHECK(jump_to(before_neighbour_site + 3, 10) == 15);
	CHECK(!is_patched(before_neighbour_site));
}

static void frequent_jumps_undo_the_patch(void)
{
	HEAT(counting);
	for (int i = 0; i < 100000 && is_patched(counting_site); i++)
		CHECK(jump_to(counting_site + 4, i + 1) == i);
	CHECK(!is_patched(counting_site));
}

static void *page_of(const void *address)
{
	return (void *)((uintptr_t)address & -PAGE);
}

static volatile int done;

THREAD(call_without_pause)
{
	long parent = getppid();

	while (!done) {
		CHECK(counting(0, 0, 0, SYS_getppid) == parent);
		CHECK(just_return(0, 0, 0, SYS_getppid) == parent);
	}
	return NULL;
}

/* Each read of the code through /proc reverts it, and the other threads heat it again. */
static void patching_races_with_execution(void)
{
	pthread_t threads[] = { spawn(call_without_pause, NULL), spawn(call_without_pause, NULL) };
	int memory = open("/proc/self/mem", O_RDONLY);
	char bytes[8];

	for (int i = 0; i < 100; i++) {
		while (patching() && !is_patched(counting_site))
			usleep(100);
		CHECK(pread(memory, bytes, 8, (off_t)counting_site) == 8 && bytes[0] == 0x0f);
		CHECK(pread(memory, bytes, 8, (off_t)just_return_site) == 8 && bytes[0] == 0x0f);
	}
	done = 1;
	CHECK(!pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
	close(memory);
}

/* mov %rcx, %rax; syscall; add $0, %rax; ret */
static const unsigned char code[] = { 0x48, 0x89, 0xc8, 0x0f, 0x05, 0x48, 0x83, 0xc0, 0, 0xc3 };
enum { SITE_AT = 3, ADDEND_AT = 8 };

static unsigned char *map_code(void)
{
	int file = open("/tmp/code", O_WRONLY | O_CREAT, 0700);
	unsigned char *mapping;

	CHECK(file >= 0 && write(file, code, sizeof(code)) == sizeof(code) && !close(file));
	file = open("/tmp/code", O_RDONLY);
	mapping = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
	CHECK(mapping != MAP_FAILED && !close(file) && !unlink("/tmp/code"));
	heat((site_function *)mapping, mapping + SITE_AT);
	return mapping;
}

static int pipe_ends[2];

THREAD(read_a_byte)
{
	char byte;

	return (void *)((site_function *)argument)(pipe_ends[0], (long)&byte, 1, SYS_read);
}

static void code_changes_under_a_sleeping_call(void)
{
	unsigned char *mapping = map_code();
	pthread_t reader;
	void *result;

	CHECK(!pipe(pipe_ends));
	reader = spawn(read_a_byte, mapping);
	usleep(50000);
	CHECK(!mprotect(mapping, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	CHECK(!memcmp(mapping, code, sizeof(code)));
	mapping[ADDEND_AT] = 10;
	CHECK(write(pipe_ends[1], "x", 1) == 1 && !pthread_join(reader, &result));
	CHECK(result == (void *)11);
}

static void code_moves_and_is_dropped(void)
{
	unsigned char *mapping = map_code();

	mapping = mremap(mapping, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, map(PAGE, 0));
	CHECK(mapping != MAP_FAILED && !memcmp(mapping, code, sizeof(code)));
	heat((site_function *)mapping, mapping + SITE_AT);
	CHECK(!madvise(mapping, PAGE, MADV_DONTNEED));
	heat((site_function *)mapping, mapping + SITE_AT);
}

static void libraries_come_and_go(void)
{
	for (int i = 0; i < 130; i++)
		CHECK(!munmap(map_code(), PAGE));
}

static void *stub_page(const unsigned char *site)
{
	int32_t displacement;

	memcpy(&displacement, site + 1, sizeof(displacement));
	return is_patched(site) ? page_of(site + 5 + displacement) : map(PAGE, 0);
}

static void the_program_takes_the_stubs_page(void)
{
	HEAT(compare);
	CHECK(mmap(stub_page(compare_site), PAGE, 0, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
	      MAP_FAILED);
	HEAT(compare);
	CHECK(!munmap(stub_page(compare_site), PAGE));
	HEAT(compare);
	CHECK(!mprotect(stub_page(compare_site), PAGE, PROT_NONE));
	HEAT(compare);
	CHECK(!madvise(stub_page(compare_site), PAGE, MADV_DONTNEED));
	CHECK(compare(0, 0, 0, SYS_getpid) == getpid());
}

/* A JIT rewrites its code in place, or through a second mapping. */
static void generated_code_is_left_alone(void)
{
	unsigned char *direct = map(PAGE, PROT_READ | PROT_WRITE | PROT_EXEC), *writable, *alias;
	int file = memfd_create("jit", 0);

	CHECK(!ftruncate(file, PAGE));
	writable = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	alias = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
	CHECK(writable != MAP_FAILED && alias != MAP_FAILED);
	memcpy(direct, code, sizeof(code));
	memcpy(writable, code, sizeof(code));
	stays_unpatched((site_function *)direct, direct + SITE_AT);
	stays_unpatched((site_function *)alias, alias + SITE_AT);
	direct[ADDEND_AT] = writable[ADDEND_AT] = 1;
	CHECK(((site_function *)direct)(0, 0, 0, SYS_getpid) == getpid() + 1);
	CHECK(((site_function *)alias)(0, 0, 0, SYS_getpid) == getpid() + 1);
}

static void the_file_keeps_its_bytes(void)
{
	extern unsigned char __executable_start[];
	int file = open("/proc/self/exe", O_RDONLY);
	unsigned char bytes[2];

	HEAT(compare);
	CHECK(pread(file, bytes, 2, compare_site - __executable_start) == 2);
	CHECK(bytes[0] == 0x0f && bytes[1] == 0x05 && is_patched(compare_site) == patching());
	close(file);
}

static void start_unpatched(void)
{
	CHECK(!is_patched(compare_site));
	HEAT(compare);
}

static void a_child_patches_for_itself(void)
{
	HEAT(compare);
	CHECK(status_after(start_unpatched) == 0);
	CHECK(is_patched(compare_site) == patching());
}

/* A byte of the program's code, in a page with a site. */
SITE(marked, "cmp $0, %rax; ret; mark: .byte 0");
extern volatile unsigned char mark;

static void expect_the_mark(void)
{
	CHECK(mark == 1 && !is_patched(marked_site));
	HEAT(marked);
	HEAT(compare);
}

static void a_child_keeps_code_changed_by_mprotect(void)
{
	void *page = page_of(marked_site);

	HEAT(marked);
	CHECK(!mprotect(page, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	mark = 1;
	CHECK(!mprotect(page, PAGE, PROT_READ | PROT_EXEC));
	HEAT(marked);
	CHECK(status_after(expect_the_mark) == 0);
}

static void change_through_proc_and_fork(void)
{
	HEAT(marked);
	CHECK(pwrite(open("/proc/self/mem", O_WRONLY), "\1", 1, (off_t)&mark) == 1);
	CHECK(status_after(expect_the_mark) == 0);
}

/* Also in a process whose parent had the patches. */
static void a_child_keeps_code_changed_through_proc(void)
{
	HEAT(marked);
	CHECK(status_after(change_through_proc_and_fork) == 0);
	change_through_proc_and_fork();
}

MAIN(CASE(shapes), CASE(unsafe_sites_are_left_alone), CASE(short_processes_are_left_alone),
     CASE(jumps_into_the_middle), CASE(frequent_jumps_undo_the_patch),
     CASE(patching_races_with_execution), CASE(code_changes_under_a_sleeping_call),
     CASE(code_moves_and_is_dropped), CASE(libraries_come_and_go),
     CASE(the_program_takes_the_stubs_page), CASE(generated_code_is_left_alone),
     CASE(the_file_keeps_its_bytes), CASE(a_child_patches_for_itself),
     CASE(a_child_keeps_code_changed_by_mprotect), CASE(a_child_keeps_code_changed_through_proc))
