#!/bin/bash
# Builds the kernel's selftests of selftests.list into selftests/, and lists them in `commands`.
set -euo pipefail

list=$(dirname "$0")/selftests.list
out=$PWD/selftests
headers=$PWD/headers

if [ "$(cat source 2>/dev/null)" != "$RUNXC_KERNEL_SOURCE" ]; then
	rm -rf "$out" "$headers"
	make --silent --jobs "$(nproc)" --directory "$RUNXC_KERNEL_SOURCE" O="$headers" headers
	echo "$RUNXC_KERNEL_SOURCE" >source
fi
mkdir -p "$out"
: >"$out/commands"
# mm/ reads from this which optional libraries there are: none.
: >"$headers/usr/include/local_config.h"

patient=$PWD/patient
mkdir -p "$patient"
cd "$RUNXC_KERNEL_SOURCE/tools/testing/selftests"
# Their waiters give up after 30 ms, in which an emulated machine may not have started them all.
for name in futex_wait futex_requeue; do
	sed -E 's/^(#define (timeout_ns|WAKE_WAIT_US)) +([0-9]+)$/\1 (30 * \3)/' \
		"futex/functional/$name.c" >"$patient/$name.c"
done
while read -r name when rest; do
	[ "$when" = quick ] || [ "$RUNXC_FULL" = 1 ] || continue
	arguments=
	[ ! -e "$patient/$name.c" ] || rest=$patient/$name.c
	[[ $rest != *' -- '* ]] || arguments=${rest#* -- }
	echo "$name $arguments" >>"$out/commands"
	[ "$out/$name" -nt "$list" ] || echo "-o $out/$name ${rest% -- *}"
done < <(grep '^[a-z]' "$list") |
	xargs --no-run-if-empty --max-lines=1 --max-procs="$(nproc)" \
		gcc -O2 -w -std=gnu99 -no-pie -pthread -Wl,-z,noexecstack -D_GNU_SOURCE= -DCAN_BUILD_32 \
		-DCAN_BUILD_64 -isystem "$headers/usr/include" -idirafter ../../include \
		-I . -I futex/include -I rseq -I ../../..
