#!/bin/busybox sh
# shellcheck shell=dash
# The testbed's first process. Its root is the outer machine's, under an overlay in memory.
set -eu
# If process 1 exited, the kernel's panic would bury the error.
trap '/bin/busybox reboot -f' EXIT
/bin/busybox --install -s /bin
export PATH=/bin

agent=$(cat /paths/agent)
cache=$(cat /paths/cache)
checkout=$(cat /paths/checkout)
kernel=$(cat /paths/kernel)

mkdir -p /outer /changes /new
mount -t virtiofs -o ro outer /outer
insmod "/outer$kernel"/modules/*/kernel/fs/overlayfs/overlay.ko
mount -t tmpfs -o mode=755 changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/outer,upperdir=/changes/upper,workdir=/changes/work root /new

attach() {
	local place="/new$1"
	shift
	mkdir -p "$place"
	mount "$@" "$place"
}

attach /proc -t proc proc
attach /sys -t sysfs sysfs
attach /sys/fs/cgroup -t cgroup2 cgroup2
attach /dev -t devtmpfs devtmpfs
attach /dev/pts -t devpts -o gid=5,mode=620,ptmxmode=666 devpts
attach /dev/mqueue -t mqueue mqueue
for place in /dev/shm /tmp /var/tmp; do
	attach $place -t tmpfs -o size=90% tmpfs
done
# Engines keep overlays here, and an overlay cannot hold another's changes.
for place in /run /var/lib/cni /var/lib/containerd /var/lib/containers /var/lib/docker; do
	attach $place -t tmpfs -o size=90%,mode=755 tmpfs
done
attach /usr/lib/modules -o bind "/outer$kernel/modules"

attach "$cache" -o bind "/outer$cache"
attach "$checkout" -t virtiofs checkout
# The checkout's share rereads a file at every open. The other one caches.
attach "$checkout/target/stage" -o bind "/outer$checkout/target/stage"
# Users other than root may be unable to reach the checkout.
attach /opt/runxc -o bind "/outer$checkout/target/stage"

mkdir /new/run/testbed
cp /start /new/run/testbed/start
touch /new/run/testbed/agent
mount -o bind "/outer$agent" /new/run/testbed/agent
exec switch_root /new /bin/sh /run/testbed/start "$checkout"
