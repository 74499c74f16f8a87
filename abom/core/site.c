// SPDX-License-Identifier: GPL-2.0 OR Apache-2.0
/*
 * A site's jump and its stub:
 *
 *	site:	jmp stub		over the SYSCALL and three more bytes
 *
 *	stub:	lea site+2(%rip), %rcx	what SYSCALL would leave there
 *		lea 1f(%rip), %r11
 *		jmp *2f(%rip)
 *	1:	lea site+2(%rip), %rcx
 *		...			the instructions that began under the jump
 *		jmp back
 *	2:	.quad entry
 */
#include "abom.h"

#define LEA_LEN		7
#define BRANCH_LEN	6
#define STUB_MOVED	(ABOM_STUB_RETURN + LEA_LEN)
#define STUB_ENTRY	(ABOM_STUB_LEN - 8)

#define OP_RET		0xc3
#define OP_JMP		0xe9

/*
 * Opcodes that are invalid in 64-bit code. As a displacement's top byte, the
 * first lead far below the site and the next far above: in either case away
 * from where its heap grows. QEMU 10 executes 0xce and 0xd4 to 0xd6.
 */
static const abom_u8 traps[] = {
	0xea, 0x9a, 0x61, 0x60, 0x3f, 0x37, 0x2f, 0x27, 0x1f, 0x1e, 0x17, 0x16, 0x0e, 0x07, 0x06,
};

#define TRAP_COUNT	(sizeof(traps) / sizeof(traps[0]))

static int is_trap(abom_u8 byte)
{
	unsigned int i;

	for (i = 0; i < TRAP_COUNT; i++)
		if (traps[i] == byte)
			return 1;
	return 0;
}

static int falls_through(const struct abom_insn *insn)
{
	return insn->kind == ABOM_PLAIN || insn->kind == ABOM_BRANCH;
}

static unsigned int moved_len(const struct abom_insn *insn)
{
	if (insn->kind == ABOM_BRANCH)
		return BRANCH_LEN;
	return insn->kind == ABOM_JUMP ? ABOM_JUMP_LEN : insn->len;
}

enum abom_verdict abom_plan(struct abom_site *site, abom_addr address,
			    const abom_u8 *code, abom_addr len)
{
	unsigned int i, at = ABOM_SYSCALL_LEN, in_stub = STUB_MOVED;
	struct abom_insn *insn;

	if (len < ABOM_SYSCALL_LEN || code[0] != 0x0f || code[1] != 0x05)
		return ABOM_NOT_SYSCALL;
	/* One page can be changed at a stroke, two cannot. */
	if (address % ABOM_PAGE_LEN > ABOM_PAGE_LEN - ABOM_JUMP_LEN)
		return ABOM_CROSSES_PAGE;
	if (len < ABOM_JUMP_LEN)
		return ABOM_TRUNCATED;

	*site = (struct abom_site){ .address = address };
	for (i = 0; i < ABOM_WINDOW_LEN && i < len; i++)
		site->code[i] = code[i];

	do {
		enum abom_verdict verdict;

		insn = &site->insn[site->moved];
		verdict = abom_decode(code + at, len - at, insn);
		if (verdict != ABOM_OK)
			return verdict;
		site->in_site[site->moved] = at;
		site->in_stub[site->moved++] = in_stub;
		at += insn->len;
		in_stub += moved_len(insn);
	} while (at < ABOM_JUMP_LEN && falls_through(insn));

	site->in_site[site->moved] = at;
	site->in_stub[site->moved] = in_stub;
	return ABOM_OK;
}

static int starts_moved_insn(const struct abom_site *site, unsigned int at)
{
	return abom_to_stub(site, site->address + at) != 0;
}

/* A RET needs no copy, so code that shares it need not trap. */
static int stays(const struct abom_site *site, unsigned int at)
{
	return site->code[at] == OP_RET && starts_moved_insn(site, at);
}

/* Other code may jump to any instruction's start, and past a RET any byte may be one. */
static int is_safe_byte(const struct abom_site *site, unsigned int at, abom_u8 byte)
{
	if (stays(site, at))
		return byte == OP_RET;
	if (starts_moved_insn(site, at) || at >= site->in_site[site->moved])
		return is_trap(byte);
	return 1;
}

static abom_addr displacement(const struct abom_site *site, abom_addr stub)
{
	return stub - (site->address + ABOM_JUMP_LEN);
}

abom_addr abom_suggest(const struct abom_site *site, unsigned int n)
{
	unsigned int at, rel = 0;
	abom_addr stub;

	if (n >= TRAP_COUNT * TRAP_COUNT)
		return 0;
	/* Traps even where the site needs none, so that fussier sites can share the page. */
	for (at = ABOM_SYSCALL_LEN; at < ABOM_JUMP_LEN; at++) {
		const abom_u8 choice[] = { 0x16, traps[n % TRAP_COUNT], traps[n / TRAP_COUNT] };
		unsigned int byte = stays(site, at) ? OP_RET : choice[at - ABOM_SYSCALL_LEN];

		rel |= byte << 8 * (at - 1);
	}
	stub = site->address + ABOM_JUMP_LEN + (int)rel;
	stub += -stub % ABOM_STUB_LEN;
	return stub ? stub : ABOM_STUB_LEN;
}

static void put(abom_u8 *out, abom_addr value, unsigned int len)
{
	for (; len; len--, value >>= 8)
		*out++ = value;
}

static abom_addr get_signed(const abom_u8 *in, unsigned int len)
{
	abom_addr value = in[len - 1] & 0x80 ? -1UL : 0;

	while (len--)
		value = value << 8 | in[len];
	return value;
}

static int fits_32_bits(abom_addr value)
{
	return value + 0x80000000UL <= 0xffffffffUL;
}

struct writer {
	abom_u8 *out;
	abom_addr stub;
	unsigned int at;
	int in_reach;
};

/* Aims the displacement at @rel_at, of the instruction that was just written. */
static void aim(struct writer *w, unsigned int rel_at, abom_addr target)
{
	abom_addr rel = target - (w->stub + w->at);

	w->in_reach &= fits_32_bits(rel);
	put(w->out + rel_at, rel, 4);
}

static void emit_relative(struct writer *w, unsigned int opcode, unsigned int len,
			  abom_addr target)
{
	put(w->out + w->at, opcode, len - 4);
	w->at += len;
	aim(w, w->at - 4, target);
}

static void emit_moved(struct writer *w, const struct abom_site *site, unsigned int n)
{
	const abom_u8 *code = site->code + site->in_site[n];
	const struct abom_insn *insn = &site->insn[n];
	abom_addr target = site->address + site->in_site[n + 1];
	unsigned int i, start = w->at;

	if (insn->rel_at)
		target += get_signed(code + insn->rel_at, insn->rel_len);

	if (insn->kind == ABOM_JUMP) {
		emit_relative(w, OP_JMP, ABOM_JUMP_LEN, target);
	} else if (insn->kind == ABOM_BRANCH) {
		unsigned int condition = code[insn->rel_at - 1] & 0xf;

		emit_relative(w, 0x800f | condition << 8, BRANCH_LEN, target);
	} else {
		for (i = 0; i < insn->len; i++)
			w->out[w->at++] = code[i];
		if (insn->rel_at)
			aim(w, start + insn->rel_at, target);
	}
}

int abom_place(struct abom_site *site, abom_addr stub, abom_addr entry,
	       abom_u8 out[ABOM_STUB_LEN])
{
	const unsigned int lea_rcx = 0x0d8d48, lea_r11 = 0x1d8d4c, jmp_indirect = 0x25ff;
	abom_addr after_syscall = site->address + ABOM_SYSCALL_LEN;
	abom_addr rel = displacement(site, stub);
	struct writer w = { out, stub, 0, 1 };
	unsigned int i;

	if (!stub || stub % ABOM_STUB_LEN || !fits_32_bits(rel))
		return 0;
	for (i = ABOM_SYSCALL_LEN; i < ABOM_JUMP_LEN; i++)
		if (!is_safe_byte(site, i, rel >> 8 * (i - 1)))
			return 0;

	for (i = 0; i < STUB_ENTRY; i++)
		out[i] = ABOM_FILLER;
	put(out + STUB_ENTRY, entry, 8);

	emit_relative(&w, lea_rcx, LEA_LEN, after_syscall);
	emit_relative(&w, lea_r11, LEA_LEN, stub + ABOM_STUB_RETURN);
	emit_relative(&w, jmp_indirect, 6, stub + STUB_ENTRY);
	emit_relative(&w, lea_rcx, LEA_LEN, after_syscall);
	for (i = 0; i < site->moved; i++)
		emit_moved(&w, site, i);
	if (falls_through(&site->insn[site->moved - 1]))
		emit_relative(&w, OP_JMP, ABOM_JUMP_LEN,
			      site->address + site->in_site[site->moved]);

	if (w.in_reach)
		site->stub = stub;
	return w.in_reach;
}

void abom_jump(const struct abom_site *site, abom_u8 out[ABOM_JUMP_LEN])
{
	out[0] = OP_JMP;
	put(out + 1, displacement(site, site->stub), 4);
}

abom_addr abom_to_program(const struct abom_site *site, abom_addr ip)
{
	abom_addr at = ip - site->stub;
	unsigned int n = site->moved;

	if (at < ABOM_STUB_RETURN)
		return site->address;
	while (n && at < site->in_stub[n])
		n--;
	return site->address + site->in_site[n];
}

abom_addr abom_to_stub(const struct abom_site *site, abom_addr ip)
{
	unsigned int n;

	for (n = 0; n < site->moved; n++)
		if (ip == site->address + site->in_site[n])
			return site->stub + site->in_stub[n];
	return 0;
}
