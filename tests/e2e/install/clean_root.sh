#!/bin/bash
# Usage: clean_root.sh deb|rpm|tarball|node|cargo INPUTS RING WORK, in the checkout and in namespaces of its
# own. Enters a throw-away copy of the clean Debian, and runs user.sh there.
set -euo pipefail
how=$1 inputs=$2 ring=$3 work=$4

mount -t tmpfs work "$work"
mkdir "$work"/{changes,scratch,root}
root=$work/root
mount -t overlay -o "lowerdir=$inputs/debian/,upperdir=$work/changes,workdir=$work/scratch" root "$root"
mount -t proc proc "$root/proc"
mount --rbind /sys "$root/sys"
mount --rbind /dev "$root/dev"
mkdir -p "$root/var/lib/containers"
for dir in dev/shm run tmp var/lib/containers; do
	mount -t tmpfs empty "$root/$dir"
done
cp --recursive "$inputs/files/." "$ring" target/podman/{busybox.tar,busybox/bin/busybox} tests/e2e/install/user.sh "$root/tmp"
mkdir "$root/tmp/changes"
mount --bind "$work/changes" "$root/tmp/changes"

cd "$root"
pivot_root . mnt
/tmp/busybox umount -l /mnt
cd /tmp
exec env --ignore-environment HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin bash user.sh "$how"
