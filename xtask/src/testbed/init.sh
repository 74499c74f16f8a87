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
mkdir -p /sys
mount -t sysfs sysfs /sys
for module in /modules/*.ko; do
	insmod "$module"
done
if [ -e /sys/module/e1000 ]; then
	ip address add 169.254.0.2/30 dev eth0
	ip link set eth0 up
	nine_p=trans=tcp,version=9p2000.L,aname=/,access=0,uname=root,msize=65536
	mount -t 9p -o $nine_p,ro,cache=loose 169.254.0.1 /outer
	mkdir /live
	mount -t 9p -o $nine_p,cache=mmap 169.254.0.1 /live
	set -- -o bind "/live$checkout"
else
	mount -t virtiofs -o ro outer /outer
	set -- -t virtiofs checkout
fi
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
if [ -e /cgroup-v1 ]; then
	attach /sys/fs/cgroup -t tmpfs -o mode=755 cgroups
	for controllers in blkio cpu,cpuacct cpuset devices freezer memory pids; do
		attach /sys/fs/cgroup/$controllers -t cgroup -o $controllers cgroup || echo "this kernel lacks $controllers"
	done
	attach /sys/fs/cgroup/systemd -t cgroup -o none,name=systemd cgroup
	ln -s cpu,cpuacct /new/sys/fs/cgroup/cpu
	ln -s cpu,cpuacct /new/sys/fs/cgroup/cpuacct
else
	attach /sys/fs/cgroup -t cgroup2 cgroup2
fi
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
attach "$checkout" "$@"
# The checkout's share rereads a file at every open. The other one caches.
attach "$checkout/target/stage" -o bind "/outer$checkout/target/stage"
# Users other than root may be unable to reach the checkout.
attach /opt/runxc -o bind "/outer$checkout/target/stage"

mkdir /new/run/testbed
cp /start /new/run/testbed/start
touch /new/run/testbed/agent
mount -o bind "/outer$agent" /new/run/testbed/agent
exec switch_root /new /bin/sh /run/testbed/start "$checkout"
