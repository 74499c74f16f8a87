#!/bin/bash
# Usage: web_server.sh podman|podman5|docker root|user DIRECTORY, in the checkout and in namespaces
# of its own.
set -euxo pipefail
name=$1 who=$2 work=$3
image=$PWD/target/podman/busybox.tar
runxc=/opt/runxc/bin/runxc

ip link set lo up
mount -t tmpfs -o mode=755 work "$work"
for dir in /run /dev/shm /var/lib/cni /var/lib/containers /var/lib/docker; do
	mount -t tmpfs -o mode=1777 private $dir
done
mount --make-rshared /
if [ "$name" = podman5 ]; then
	mkdir "$work/podman5"
	mount --bind target/prepared/engines/podman5/ "$work/podman5"
fi
cp "$image" "$work/image.tar"
install -d -m 1777 "$work/volume"
cp target/programs/unix_client "$work/volume"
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

limits=(--memory 128m --cpus 1)
[ "$who" = root ] || limits=()
case $name in
podman)
	engine=("${as[@]}" podman --storage-driver overlay)
	;;
podman5)
	cat >containers.conf <<-END
		$(</etc/containers/containers.conf)
		conmon_path = ["$work/podman5/bin/conmon"]
		helper_binaries_dir = ["$work/podman5/bin", "$work/podman5/libexec/podman", "$work/podman5/lib/podman", "/usr/bin"]
		[network]
		default_rootless_network_cmd = "slirp4netns"
		firewall_driver = "iptables"
	END
	engine=("${as[@]}" env "CONTAINERS_CONF=$work/containers.conf" podman5/bin/podman --storage-driver overlay)
	;;
docker)
	trap 'tail -n 20 daemons.log >&2; rmdir "/sys/fs/cgroup/${work##*/}" || :' EXIT
	# dockerd gives a containerd of its own too little time to start under emulation.
	containerd --config /dev/null --root containerd >>daemons.log 2>&1 &
	wait_for_log 'containerd successfully booted'
	dockerd --containerd /run/containerd/containerd.sock --add-runtime runxc=$runxc \
		--userland-proxy=false --dns 127.0.0.1 --cgroup-parent "/${work##*/}" >>daemons.log 2>&1 &
	wait_for_log 'API listen on'
	engine=(/usr/bin/docker --host unix:///run/docker.sock)
	;;
esac
engine() { "${engine[@]}" "$@"; }

engine --version
engine import - localhost/web <image.tar >/dev/null
network=()
if [ "$name" = docker ]; then
	engine network create backend >/dev/null
	network=(--network backend)
fi
server='mkdir /www; echo hello >/www/index.html; httpd -p 80 -h /www; trap "exit 3" TERM; sleep 9999 & wait'
run=(run --runtime runxc "${limits[@]}" "${network[@]}")
engine "${run[@]}" --detach --name web --volume "$work/volume:/v" --publish 127.0.0.1:8080:80 localhost/web sh -ec "$server" >/dev/null
fetch() { curl --silent --show-error --noproxy '*' --max-time 30 --retry 20 --retry-delay 2 --retry-all-errors 127.0.0.1:8080; }
[ "$(fetch)" = hello ]

engine exec web sh -ec 'grep calls_trapped /proc/xlibos/stats; pidof httpd; echo changed >/www/index.html' >&2
[ "$(fetch)" = changed ]
[ "$(engine exec --tty --user 7 web sh -c 'test -t 1 && id -u')" = $'7\r' ]
"${as[@]}" ssh-agent -a "$work/volume/agent" >/dev/null
[ "$(engine exec web sh -c '/v/unix_client /v/agent && echo ended')" = ended ]
engine cp web:/www/index.html - | tar --extract --to-stdout | grep -x changed >&2
if [ "$name" = docker ]; then
	[ "$(engine "${run[@]}" --rm localhost/web sh -ec 'nslookup -type=a web. >&2; wget -qO- web')" = changed ]
fi

engine stop --time 120 web >/dev/null
[ "$(engine inspect --format '{{.State.ExitCode}}' web)" = 3 ]
if [ "$who" = root ]; then
	engine "${run[@]}" --name hog localhost/web tail /dev/zero || [ $? = 137 ]
	[ "$(engine inspect --format '{{.State.OOMKilled}}' hog)" = true ]
	engine rm hog >/dev/null
fi
engine rm web >/dev/null
if pgrep --list-name '^runxc:' --runstates R,S,D; then
	exit 1
fi
