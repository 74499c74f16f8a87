#!/bin/bash
# Makes $1/busybox, a root filesystem, and $1/busybox.tar from this machine's static busybox.
set -euo pipefail
cd "$1"
busybox=$(command -v busybox)
if [ -e busybox.tar ] && cmp -s "$busybox" busybox/bin/busybox; then
	exit
fi
if ldd "$busybox" >/dev/null 2>&1; then
	echo "xtask: $busybox is linked dynamically; install a static busybox" >&2
	exit 1
fi

umask 022
rm -rf busybox busybox.tar images.tar
mkdir -p busybox/{bin,dev,etc,home,proc,root,run,sys,tmp,var/tmp}
chmod 1777 busybox/tmp busybox/var/tmp
cp "$busybox" busybox/bin/busybox
for applet in $("$busybox" --list); do
	[ "$applet" = busybox ] || ln -s busybox "busybox/bin/$applet"
done
printf '%s\n' root:x:0:0:root:/root:/bin/sh nobody:x:65534:65534:nobody:/:/bin/false >busybox/etc/passwd
printf '%s\n' root:x:0: nogroup:x:65534: >busybox/etc/group
tar --create --file busybox.tar.new --directory busybox --owner 0 --group 0 --sort name .
mv busybox.tar.new busybox.tar
