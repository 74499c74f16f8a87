#!/bin/sh
# Does in the testbed what a distribution's boot would, then runs the agent in the checkout, $1.
set -eu
# If process 1 exited, the kernel's panic would bury the error.
trap '/bin/busybox reboot -f' EXIT
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
cd "$1"

mount --make-rshared /
if grep -qw vmx /proc/cpuinfo; then
	# Bochs's virtual APIC has faults of its own.
	modprobe kvm-intel enable_apicv=0
else
	modprobe kvm-amd
fi
modprobe tun
[ -e /dev/fuse ] || modprobe fuse
mount -t debugfs debugfs /sys/kernel/debug
mknod /dev/vhost-net c 10 238
mknod /dev/loop-control c 10 237
chmod 666 /dev/kvm /dev/net/tun /dev/vhost-net /dev/fuse
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
mkdir -m 1777 /run/lock
[ -d /sys/fs/cgroup/pids ] || echo '+cpu +cpuset +io +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
prlimit --pid $$ --nofile=1048576:1048576

ip link set lo up
echo testbed >/proc/sys/kernel/hostname
rm -f /etc/hosts /etc/resolv.conf
printf '127.0.0.1 localhost testbed\n::1 localhost\n' >/etc/hosts
: >/etc/resolv.conf

mkdir -p /etc/containers
rm -rf /etc/containers/containers.conf.d /etc/containers/storage.conf
sed 's|^runxc = .*|runxc = ["/opt/runxc/bin/runxc"]|' target/podman/containers.conf >/etc/containers/containers.conf

# Importing takes seconds here, so the first boot saves its result for the later ones.
images=$PWD/target/podman/images.tar
storage=/var/lib/containers/storage
mkdir $storage
if [ -e "$images" ]; then
	tar --extract --file "$images" --directory $storage
else
	podman import --quiet --change 'CMD ["sh"]' target/podman/busybox.tar localhost/busybox
	saved=$(mktemp "$images.XXXXXX")
	tar --create --file "$saved" --directory $storage overlay overlay-images overlay-layers
	chmod 644 "$saved"
	mv "$saved" "$images"
fi

# This shell stays as process 1, to reap orphans.
/run/testbed/agent agent
