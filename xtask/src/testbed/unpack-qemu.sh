#!/bin/bash
# Unpacks the QEMU of Debian 12's backports into the current directory.
set -euo pipefail

"$DEBIAN" bookworm-backports apt-get download qemu-system-x86 qemu-system-data seabios
for package in ./*.deb; do
	dpkg-deb --extract "$package" .
done
rm ./*.deb
qemu=usr/bin/qemu-system-x86_64

# Usage: disarm BYTES SKIPPED NO-OP. Overwrites an instruction in the one place of 10.0.2 that has these bytes.
disarm() {
	local place
	place=$(LC_ALL=C grep --text --only-matching --byte-offset --perl-regexp "$1" $qemu | cut -d: -f1) || true
	if [[ $place =~ ^[0-9]+$ ]]; then
		printf '%b' "$3" | dd of=$qemu bs=1 seek=$((place + $2)) conv=notrunc status=none
	else
		echo "xtask: this build of QEMU is not the one that xtask can mend, so guests may hang now and then" >&2
	fi
}

# VMRUN injects an interrupt, but also leaves it in cs->exception_index. If QEMU then pauses the
# CPU before the next exception, the guest gets it again, even with interrupts off.
disarm '\x41\x0f\xb6\xf4\x44\x89\xab\xe0\x33\x00\x00\x89\xb3\x10\xd7\xff\xff' 11 '\x66\x0f\x1f\x44\x00\x00'

# Whenever any CPU restores its FPU, cpu_clear_ignne() rewrites the first CPU's hflags2 without a
# lock. That can undo the first CPU's switch of nested paging at a VM entry or exit, and the guest
# or the testbed's kernel then runs on the other's memory. Only MS-DOS needs the flag that it clears.
disarm '\x81\xa0\x74\x2c\x00\x00\x7f\xff\xff\xff\x48\x83\xc4\x08' 0 '\x66\x2e\x0f\x1f\x84\x00\x00\x00\x00\x00'
$qemu --version >/dev/null
