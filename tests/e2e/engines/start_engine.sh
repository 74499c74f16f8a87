#!/bin/bash
# Usage: start_engine.sh SCRIPT podman|podman5|docker|docker28 root|user cgroupfs|systemd DIRECTORY,
# in the checkout and as the first process of namespaces of its own. Sets the engine up, and runs
# SCRIPT in DIRECTORY with the function `engine`.
set -euxo pipefail
script=$(realpath "$1") name=$2 who=$3 driver=$4 work=$5
runxc=/opt/runxc/bin/runxc

cgroup=/sys/fs/cgroup/${work##*/}
if [ "$driver" = systemd ] && [ ! -e "$cgroup" ]; then
	mkdir "$cgroup"
	echo $$ >"$cgroup/cgroup.procs"
	exec unshare --cgroup bash "$0" "$@"
fi

ip link set lo up
mount -t tmpfs -o mode=755 work "$work"
for dir in /run /dev/shm /var/lib/cni /var/lib/containers /var/lib/docker; do
	mount -t tmpfs -o mode=1777 private $dir
done
mount --make-rshared /
for programs in podman5 newer; do
	if [ -e target/prepared/engines/$programs ]; then
		mkdir "$work/$programs"
		mount --bind target/prepared/engines/$programs/ "$work/$programs"
	fi
done
cp target/podman/busybox.tar "$work/image.tar"
install -d -m 1777 "$work/volume"
cp target/programs/unix_{client,server} "$work/volume"
cd "$work"

as=()
if [ "$who" = user ]; then
	{ cat /etc/passwd && echo "tester:x:4242:4242::$work/home:/bin/sh"; } >passwd
	echo tester:200000:65536 >subuid
	mount --bind passwd /etc/passwd
	mount --bind subuid /etc/subuid
	mount --bind subuid /etc/subgid
	install -d -o 4242 -g 4242 -m 700 home /run/user/4242
	as=(setpriv --reuid=4242 --regid=4242 --clear-groups env "HOME=$work/home" XDG_RUNTIME_DIR=/run/user/4242)
fi

wait_for_log() {
	until grep -qs "$1" daemons.log; do
		kill -0 $!
		sleep 3
	done
}

start_docker() {
	trap 'tail -n 20 daemons.log >&2; rmdir "$cgroup" || :' EXIT
	[ "$driver" = systemd ] || set -- --cgroup-parent "/${work##*/}"
	# dockerd gives a containerd of its own too little time to start under emulation.
	echo 'version = 2' >containerd.toml
	containerd --config containerd.toml --root "$work/containerd" >>daemons.log 2>&1 &
	wait_for_log 'containerd successfully booted'
	dockerd --containerd /run/containerd/containerd.sock --add-runtime runxc=$runxc "$@" \
		--exec-opt "native.cgroupdriver=$driver" --userland-proxy=false --dns 127.0.0.1 >>daemons.log 2>&1 &
	wait_for_log 'API listen on'
	export DOCKER_HOST=unix:///run/docker.sock
	engine=(docker)
}

run_script() {
	case $name in
	podman)
		engine=("${as[@]}" podman --storage-driver overlay --cgroup-manager "$driver")
		;;
	podman5)
		cat >containers.conf <<-END
			$(sed "s/\"cgroupfs\"/\"$driver\"/" /etc/containers/containers.conf)
			conmon_path = ["$work/podman5/bin/conmon"]
			helper_binaries_dir = ["$work/podman5/bin", "$work/podman5/libexec/podman", "$work/podman5/lib/podman", "$work/newer/bin", "/usr/bin"]
			[network]
			firewall_driver = "iptables"
		END
		# pasta copies the interface that has the default route, here one as NetworkManager leaves it.
		ip -batch - <<-END
			link add uplink type veth peer name router
			address add 192.0.2.2/24 dev uplink noprefixroute
			address add 2001:db8::2/64 dev uplink nodad
			link set router up
			link set uplink up
			route add 192.0.2.0/24 dev uplink proto kernel src 192.0.2.2
			route add default via 192.0.2.1
			route add default via 2001:db8::1
		END
		engine=("${as[@]}" env "CONTAINERS_CONF=$work/containers.conf" podman5/bin/podman --storage-driver overlay)
		;;
	docker) start_docker ;;
	docker28)
		PATH=$work/newer/sbin:$work/newer/bin:$PATH
		start_docker
		;;
	esac
	engine --version
	engine import - localhost/web <image.tar >/dev/null
	# shellcheck source=/dev/null
	. "$script"
	if pgrep --list-name '^runxc:' --runstates R,S,D; then
		exit 1
	fi
}
engine() { "${engine[@]}" "$@"; }
fetch() { curl --silent --show-error --noproxy '*' --max-time 30 --retry 20 --retry-delay 2 --retry-all-errors "${1:-127.0.0.1}:8080"; }

if [ "$driver" = cgroupfs ]; then
	run_script
	exit
fi

umount /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
units=/run/units
mkdir $units
echo '[Unit]' | tee $units/{sysinit,basic,shutdown}.target >/dev/null
printf '[Unit]\nDefaultDependencies=no\n[Socket]\nListenStream=/run/dbus/system_bus_socket\n' >$units/dbus.socket
printf '[Unit]\nDefaultDependencies=no\nRequires=dbus.socket\nAfter=dbus.socket\n[Service]\nExecStart=%s\n' \
	'/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile' >$units/dbus.service
{
	until busctl status org.freedesktop.systemd1 &>/dev/null; do sleep 1; done
	run_script &
	status=0
	wait $! || status=$?
	systemctl --force exit $status
} &
export container=test SYSTEMD_UNIT_PATH=$units SYSTEMD_GENERATOR_PATH=$units/none
exec /lib/systemd/systemd --unit=dbus.service --log-target=null --show-status=no
