// SPDX-License-Identifier: GPL-2.0 OR Apache-2.0
/*
 * A decoder for the instructions that compilers put after a SYSCALL. It is an
 * allowlist: a site next to anything else is left alone.
 */
#include "abom.h"

/* What follows an opcode. 0 is an opcode that we do not move. */
#define BARE	0x01
#define MODRM	0x02
#define IMM8	0x04
#define IMM32	0x08	/* 16 bits after an operand-size prefix */
#define IMM64	0x10	/* as IMM32, but 64 bits after REX.W */
#define REL8	0x20
#define REL32	0x40

#define REX_W	0x08

struct opcode {
	abom_u8 size16;		/* prefix 66 */
	abom_u8 repeat;		/* prefix f2 or f3, or 0 */
	abom_u8 segment;
	abom_u8 rex;
	abom_u8 escaped;	/* starts with 0f */
	abom_u8 byte;
	abom_u8 next;		/* the ModRM byte, if the opcode has one */
};

static unsigned int reg_field(const struct opcode *op)
{
	return op->next >> 3 & 7;
}

static unsigned int one_byte_form(const struct opcode *op)
{
	static const abom_u8 arithmetic[8] = { MODRM, MODRM, MODRM, MODRM, IMM8, IMM32 };
	unsigned int reg = reg_field(op);

	/* "rep ret" and PAUSE */
	if (op->repeat)
		return op->repeat == 0xf3 && (op->byte == 0xc3 || op->byte == 0x90) ? BARE : 0;

	switch (op->byte) {
	case 0x00 ... 0x3f:
		return arithmetic[op->byte & 7];
	case 0x50 ... 0x5f:	/* push, pop */
	case 0x90 ... 0x99:	/* nop, xchg, sign extension */
	case 0xc3:		/* ret */
	case 0xc9:		/* leave */
		return BARE;
	case 0x63:		/* movsxd */
	case 0x84 ... 0x8b:	/* test, xchg, mov */
	case 0xd0 ... 0xd3:	/* shifts */
		return MODRM;
	case 0x8d:		/* lea */
		return op->next < 0xc0 ? MODRM : 0;
	case 0x6a:		/* push */
	case 0xa8:		/* test */
	case 0xb0 ... 0xb7:	/* mov */
		return IMM8;
	case 0x68:
	case 0xa9:
		return IMM32;
	case 0xb8 ... 0xbf:
		return IMM64;
	case 0x6b:		/* imul */
	case 0x80:		/* arithmetic */
	case 0x83:
	case 0xc0 ... 0xc1:	/* shifts */
		return MODRM | IMM8;
	case 0x69:
	case 0x81:
		return MODRM | IMM32;
	case 0xc6:		/* mov */
		return reg == 0 ? MODRM | IMM8 : 0;
	case 0xc7:
		return reg == 0 ? MODRM | IMM32 : 0;
	case 0xf6 ... 0xf7:	/* test; not, neg, mul, imul */
		if (reg == 0)
			return MODRM | (op->byte & 1 ? IMM32 : IMM8);
		return reg >= 2 && reg <= 5 ? MODRM : 0;
	case 0xfe:		/* inc, dec */
		return reg <= 1 ? MODRM : 0;
	case 0xff:		/* inc, dec, jmp, push. A call would push the stub's address. */
		return reg <= 1 || reg == 4 || reg == 6 ? MODRM : 0;
	case 0x70 ... 0x7f:
	case 0xeb:
		return REL8;
	case 0xe9:
		return REL32;
	default:
		return 0;
	}
}

static unsigned int two_byte_form(const struct opcode *op)
{
	switch (op->byte) {
	case 0x10 ... 0x11:	/* movups, movupd, movss, movsd */
		return MODRM;
	case 0x1e:		/* endbr64 */
		return op->repeat == 0xf3 && op->next == 0xfa ? MODRM : 0;
	case 0x6f:		/* movdqa, movdqu, movq */
	case 0x7e ... 0x7f:
		return op->repeat == 0xf3 || op->size16 ? MODRM : 0;
	}
	if (op->repeat)
		return 0;

	switch (op->byte) {
	case 0x1f:		/* nop */
	case 0x28 ... 0x29:	/* movaps */
	case 0x40 ... 0x4f:	/* cmov */
	case 0x57:		/* xorps */
	case 0x90 ... 0x9f:	/* set */
	case 0xa3:		/* bt */
	case 0xaf:		/* imul */
	case 0xb6 ... 0xb7:	/* movzx */
	case 0xbe ... 0xbf:	/* movsx */
		return MODRM;
	case 0x6e:		/* movd */
	case 0xd6:		/* movq */
	case 0xef:		/* pxor */
		return op->size16 ? MODRM : 0;
	case 0x80 ... 0x8f:
		return REL32;
	default:
		return 0;
	}
}

/* Reading on past the end gives zeroes; the length tells afterwards. */
struct reader {
	const abom_u8 *code;
	abom_addr len;
	unsigned int at;
};

static abom_u8 peek(const struct reader *in)
{
	return in->at < in->len ? in->code[in->at] : 0;
}

static abom_u8 take(struct reader *in)
{
	abom_u8 byte = peek(in);

	in->at++;
	return byte;
}

static void read_opcode(struct reader *in, struct opcode *op)
{
	for (; in->at < ABOM_MAX_INSN_LEN; in->at++) {
		abom_u8 byte = peek(in);

		if (byte == 0x66 && !op->repeat)
			op->size16 = 1;
		else if ((byte == 0xf2 || byte == 0xf3) && !op->repeat && !op->size16)
			op->repeat = byte;
		else if (byte == 0x2e || byte == 0x3e || byte == 0x64 || byte == 0x65)
			op->segment = byte;
		else
			break;
	}
	if ((peek(in) & 0xf0) == 0x40)
		op->rex = take(in);
	op->byte = take(in);
	op->escaped = op->byte == 0x0f;
	if (op->escaped)
		op->byte = take(in);
	op->next = peek(in);
}

static void read_modrm(struct reader *in, struct abom_insn *insn)
{
	abom_u8 modrm = take(in);
	unsigned int mod = modrm >> 6, base = modrm & 7;

	if (mod == 3)
		return;
	if (mod == 0 && base == 5) {
		insn->rel_at = in->at;
		insn->rel_len = 4;
	}
	if (base == 4)
		base = take(in) & 7;
	if (mod == 1)
		in->at += 1;
	else if (mod == 2 || base == 5)
		in->at += 4;
}

static unsigned int immediate_len(const struct opcode *op, unsigned int form)
{
	if (form & (IMM8 | REL8))
		return 1;
	if (!(form & (IMM32 | IMM64 | REL32)))
		return 0;
	if (op->rex & REX_W)
		return form & IMM64 ? 8 : 4;
	return op->size16 ? 2 : 4;
}

static enum abom_kind kind_of(const struct opcode *op, unsigned int form)
{
	if (op->escaped)
		return form & REL32 ? ABOM_BRANCH : ABOM_PLAIN;
	if (op->byte == 0xe9 || op->byte == 0xeb)
		return ABOM_JUMP;
	if (op->byte == 0xc3 || (op->byte == 0xff && reg_field(op) == 4))
		return ABOM_LEAVE;
	return form & REL8 ? ABOM_BRANCH : ABOM_PLAIN;
}

enum abom_verdict abom_decode(const abom_u8 *code, abom_addr len, struct abom_insn *insn)
{
	struct reader in = { code, len, 0 };
	struct opcode op = { 0 };
	unsigned int form;

	read_opcode(&in, &op);
	if (in.at > len)
		return ABOM_TRUNCATED;
	form = op.escaped ? two_byte_form(&op) : one_byte_form(&op);
	if (!form)
		return ABOM_UNKNOWN_INSN;

	*insn = (struct abom_insn){ .kind = kind_of(&op, form) };
	/* Intel and AMD disagree on 16-bit transfers of control. */
	if (insn->kind != ABOM_PLAIN && op.size16)
		return ABOM_UNKNOWN_INSN;
	if (form & MODRM)
		read_modrm(&in, insn);
	if (form & (REL8 | REL32)) {
		insn->rel_at = in.at;
		insn->rel_len = immediate_len(&op, form);
	}
	in.at += immediate_len(&op, form);

	if (in.at > ABOM_MAX_INSN_LEN)
		return ABOM_UNKNOWN_INSN;
	insn->len = in.at;
	return in.at > len ? ABOM_TRUNCATED : ABOM_OK;
}
