#!/bin/bash
# Turns the kernel's packages in the current directory into `vmlinuz`, `vmlinux` and
# `modules/RELEASE`. `early` gets the modules that the arguments name, in the order of loading.
# The emulator is slow to decompress, so everything is decompressed here.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

mkdir package
for deb in ./*.deb; do
	ar x "$deb"
	tar --extract --file data.tar* --directory package
	rm ./*.tar* debian-binary
done
found=$(find package -type f -name 'vmlinuz*' -print -quit)
if [ -z "$found" ] || [ -z "$(find package -name "kvm.ko*")" ]; then
	echo "xtask: the package lacks a kernel or its modules. A linux-binary package needs its linux-modules package beside it" >&2
	exit 1
fi
mv "$found" vmlinuz

# The x86 boot header gives the place of the compressed ELF kernel, whose size follows it.
field() { od --address-radix=n --format="u$2" --skip-bytes=$(($1)) --read-bytes="$2" vmlinuz; }
start=$((($(field 0x1f1 1) + 1) * 512 + $(field 0x248 4)))
case $(($(field $start 1))) in
2) decompress=lz4 ;;
253) decompress=xz ;;
*) decompress=zstd ;;
esac
dd if=vmlinuz iflag=skip_bytes,count_bytes skip=$start count=$(($(field 0x24c 4) - 4)) bs=1M status=none |
	$decompress --quiet --decompress --stdout >vmlinux

mkdir lib early
mv "$(find package -type d -path '*/lib/modules')" lib/modules
find lib -name '*.ko.xz' -print0 | xargs -0 -r -n 64 -P "$(nproc)" xz --decompress
release=$(ls lib/modules)
# The split packages do not say what is built in, so that is taken for missing.
depmod --basedir . "$release" 2>/dev/null
{ modprobe --quiet --dirname . --set-version "$release" --config /dev/null --show-depends --all "$@" || true; } |
	awk '$1 == "insmod" && !seen[$2]++ { printf "%s early/%02d.ko\n", $2, NR }' | xargs -r -L 1 cp
mv lib/modules modules
rm -rf lib package ./*.deb
