// A program in ring 0 that goes around its kernel and drives the VM's devices itself.
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 4096
#define FRAME 0x000ffffffffff000ull
// Where the kernel maps all of memory.
#define DIRECT_MAP 0xffff888000000000ull
#define VIRTIO_BASE 0xd0000000ull
#define FIRST_NIC 0
#define FILE_SYSTEM 11
#define QUEUE_SIZE 8

static inline volatile uint64_t *page_table_entry(const volatile void *address)
{
	volatile uint64_t *entry = NULL;
	uint64_t table;

	asm volatile("mov %%cr3, %0" : "=r"(table));
	for (int shift = 39; shift >= 12; shift -= 9) {
		entry = (uint64_t *)(DIRECT_MAP + (table & FRAME)) + ((uintptr_t)address >> shift & 511);
		table = *entry;
	}
	return entry;
}

static inline uint64_t physical(const volatile void *address)
{
	return (*page_table_entry(address) & FRAME) | (uintptr_t)address % PAGE;
}

static inline void *new_page(void)
{
	void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	if (page == MAP_FAILED)
		err(1, "mmap");
	return page;
}

static inline volatile uint32_t *map_device(int index)
{
	void *page = new_page();
	volatile uint64_t *entry = page_table_entry(page);

	*entry = (*entry & ~FRAME) | (VIRTIO_BASE + index * PAGE);
	asm volatile("invlpg (%0)" : : "r"(page) : "memory");
	return page;
}

struct queue {
	struct {
		uint64_t address;
		uint32_t length;
		uint16_t flags, next;
	} descriptors[QUEUE_SIZE];
	struct {
		uint16_t flags, index, ring[QUEUE_SIZE + 2];
	} available;
	struct {
		uint16_t flags, index;
		uint32_t ring[2 * QUEUE_SIZE + 1];
	} used;
	volatile uint32_t *registers;
};

// Takes a device from the kernel's driver, and sets up its queue 1 alone.
static inline volatile struct queue *seize(int device)
{
	volatile struct queue *queue = new_page();
	volatile uint32_t *registers = queue->registers = map_device(device);
	const uint32_t steps[][2] = {
		{0x70, 0}, {0x24, 1}, {0x20, 1}, {0x70, 11}, {0x30, 1}, {0x38, QUEUE_SIZE},
		{0x80, physical(queue->descriptors)}, {0x90, physical(&queue->available)},
		{0xa0, physical(&queue->used)}, {0x44, 1}, {0x70, 15},
	};

	// No interrupts: the kernel's driver would get them.
	queue->available.flags = 1;
	for (size_t i = 0; i < sizeof(steps) / sizeof(*steps); i++)
		registers[steps[i][0] / 4] = steps[i][1];
	return queue;
}

// Gives the device a buffer to read and, unless it is 0, a page to write. Waits for the answer.
static inline void submit(volatile struct queue *queue, uint64_t request, uint32_t length,
			  uint64_t reply)
{
	queue->descriptors[0].address = request;
	queue->descriptors[0].length = length;
	queue->descriptors[0].flags = reply ? 1 : 0;
	queue->descriptors[0].next = 1;
	queue->descriptors[1].address = reply;
	queue->descriptors[1].length = PAGE;
	queue->descriptors[1].flags = 2;
	asm volatile("" : : : "memory");
	queue->available.index++;
	queue->registers[0x50 / 4] = 1;
	while (queue->used.index != queue->available.index)
		usleep(1000);
	asm volatile("" : : : "memory");
}

// The test's cue that it has seen the output so far.
static inline void wait_for_end_of_input(void)
{
	char byte;

	fflush(stdout);
	while (read(0, &byte, 1) > 0)
		;
}
