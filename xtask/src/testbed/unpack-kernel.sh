#!/bin/bash
# Turns the kernel package in the current directory into `vmlinux` and `modules/RELEASE`.
# The emulator is slow to decompress, so everything is decompressed here.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

mkdir package
ar x ./*.deb
tar --extract --file data.tar* --directory package

# The x86 boot header gives the place of the compressed ELF kernel, whose size follows it.
vmlinuz=$(find package -type f -name 'vmlinuz*' -print -quit)
field() { od --address-radix=n --format="u$2" --skip-bytes=$(($1)) --read-bytes="$2" "$vmlinuz"; }
start=$((($(field 0x1f1 1) + 1) * 512 + $(field 0x248 4)))
dd if="$vmlinuz" iflag=skip_bytes,count_bytes skip=$start count=$(($(field 0x24c 4) - 4)) bs=1M status=none |
	zstd --quiet --decompress >vmlinux

mkdir lib
mv "$(find package -type d -path '*/lib/modules')" lib/modules
find lib -name '*.ko.xz' -print0 | xargs -0 -r -n 64 -P "$(nproc)" xz --decompress
depmod --basedir . "$(ls lib/modules)"
mv lib/modules modules
rm -rf lib package ./*.deb ./*.tar* debian-binary
