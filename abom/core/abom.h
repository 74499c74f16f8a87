/* SPDX-License-Identifier: GPL-2.0 OR Apache-2.0 */
/*
 * The core of ABOM: decides whether a system call site can be patched, and
 * makes the bytes that do it. Freestanding, because the kernel and the abom
 * tool compile this one copy. docs/abom.md explains the design.
 */
#ifndef ABOM_CORE_H
#define ABOM_CORE_H

typedef __UINT8_TYPE__ abom_u8;
typedef unsigned long abom_addr;

#define ABOM_PAGE_LEN		4096
#define ABOM_SYSCALL_LEN	2
#define ABOM_JUMP_LEN		5
#define ABOM_MAX_INSN_LEN	15
/* The instructions that can start under the jump, after the SYSCALL. */
#define ABOM_MAX_MOVED		(ABOM_JUMP_LEN - ABOM_SYSCALL_LEN)
/* From the SYSCALL to the furthest end of the last of them. */
#define ABOM_WINDOW_LEN		(ABOM_JUMP_LEN - 1 + ABOM_MAX_INSN_LEN)

#define ABOM_STUB_LEN		64
/* Where in a stub the kernel returns to, with RCX still to be restored. */
#define ABOM_STUB_RETURN	20
/* An invalid opcode, for the bytes of a stub page that hold no code. */
#define ABOM_FILLER		0x06

enum abom_verdict {
	ABOM_OK,
	ABOM_NOT_SYSCALL,
	ABOM_CROSSES_PAGE,
	ABOM_TRUNCATED,
	ABOM_UNKNOWN_INSN,
};

enum abom_kind {
	ABOM_PLAIN,		/* goes on to the next instruction */
	ABOM_BRANCH,		/* conditional, to a relative target */
	ABOM_JUMP,		/* unconditional, to a relative target */
	ABOM_LEAVE,		/* RET or an indirect jump */
};

struct abom_insn {
	abom_u8 len;
	abom_u8 kind;
	/* Where a branch's or RIP-relative operand's displacement lies; 0 if none. */
	abom_u8 rel_at;
	abom_u8 rel_len;
};

struct abom_site {
	abom_addr address;		/* of the SYSCALL */
	abom_addr stub;			/* 0 until abom_place() */
	abom_u8 code[ABOM_WINDOW_LEN];	/* the original bytes */
	abom_u8 moved;			/* instructions that run in the stub */
	struct abom_insn insn[ABOM_MAX_MOVED];
	/* Each one's offset in the site and in the stub, then that of their end. */
	abom_u8 in_site[ABOM_MAX_MOVED + 1];
	abom_u8 in_stub[ABOM_MAX_MOVED + 1];
};

/* Decodes one instruction, if it is known to run the same at another address. */
enum abom_verdict abom_decode(const abom_u8 *code, abom_addr len, struct abom_insn *insn);

/* Examines the @len bytes of @code that lie at @address. */
enum abom_verdict abom_plan(struct abom_site *site, abom_addr address,
			    const abom_u8 *code, abom_addr len);

/* The @n-th best address for the site's stub, or 0 after the last. */
abom_addr abom_suggest(const struct abom_site *site, unsigned int n);

/*
 * Makes the stub that would lie at @stub and enter the kernel at @entry.
 * Returns 0, and leaves @site alone, if the site cannot use that address.
 */
int abom_place(struct abom_site *site, abom_addr stub, abom_addr entry,
	       abom_u8 out[ABOM_STUB_LEN]);

/* The bytes that replace the start of a placed site. */
void abom_jump(const struct abom_site *site, abom_u8 out[ABOM_JUMP_LEN]);

/* Where the program would be, if a thread is at @ip in the stub. */
abom_addr abom_to_program(const struct abom_site *site, abom_addr ip);

/* The stub's copy of the instruction at @ip, or 0 if it has none. */
abom_addr abom_to_stub(const struct abom_site *site, abom_addr ip);

#endif
