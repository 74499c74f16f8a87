/*
 * A QEMU plugin that counts the instructions which cost a processor far more than the others, at
 * every level of virtualization. Its argument, counts=FILE, is where it keeps its table.
 */
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Debian ships no header for plugins. This is version 3 of their interface, from QEMU 9.1. */
struct block;
struct instruction;
int qemu_plugin_version = 3;
size_t qemu_plugin_tb_n_insns(const struct block *block);
struct instruction *qemu_plugin_tb_get_insn(const struct block *block, size_t index);
size_t qemu_plugin_insn_data(const struct instruction *instruction, void *to, size_t room);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*call)(uint64_t, struct block *));
void qemu_plugin_register_vcpu_insn_exec_cb(struct instruction *instruction,
					    void (*call)(unsigned int, void *), int flags, void *data);

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static const struct {
	char name[8];
	const char *opcode;
} kinds[] = {
	{ "syscall", "\x0f\x05" }, { "sysret", "\x0f\x07" }, { "iret", "\xcf" },
	{ "swapgs", "\x0f\x01\xf8" }, { "cli", "\xfa" }, { "sti", "\xfb" }, { "popf", "\x9d" },
	{ "lfence", "\x0f\xae\xe8" }, { "cpuid", "\x0f\xa2" }, { "wrmsr", "\x0f\x30" },
	{ "mov cr", "\x0f\x22" }, { "vmrun", "\x0f\x01\xd8" },
};

static struct {
	char name[8];
	uint64_t count;
} *table;

/* A machine that counts runs its CPUs in turn. */
static void on_execution(unsigned int cpu, void *count)
{
	(void)cpu;
	++*(uint64_t *)count;
}

static void on_translation(uint64_t id, struct block *block)
{
	(void)id;
	for (size_t index = 0; index < qemu_plugin_tb_n_insns(block); index++) {
		struct instruction *instruction = qemu_plugin_tb_get_insn(block, index);
		char bytes[4] = { 0 };
		const char *opcode = bytes;

		qemu_plugin_insn_data(instruction, bytes, sizeof(bytes));
		/* A REX prefix */
		opcode += (bytes[0] & 0xf0) == 0x40;
		for (size_t kind = 0; kind < COUNT(kinds); kind++)
			if (!memcmp(opcode, kinds[kind].opcode, strlen(kinds[kind].opcode)))
				qemu_plugin_register_vcpu_insn_exec_cb(instruction, on_execution, 0,
								       &table[kind].count);
	}
}

int qemu_plugin_install(uint64_t id, const void *qemu, int count, char **arguments)
{
	const size_t size = COUNT(kinds) * sizeof(*table);
	int file = count == 1 ? open(arguments[0] + strlen("counts="), O_RDWR | O_CREAT, 0644) : -1;

	(void)qemu;
	if (file < 0 || ftruncate(file, size))
		return -1;
	table = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	close(file);
	if (table == MAP_FAILED)
		return -1;
	for (size_t kind = 0; kind < COUNT(kinds); kind++)
		memcpy(table[kind].name, kinds[kind].name, sizeof(table->name));
	qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
	return 0;
}
