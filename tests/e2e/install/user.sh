#!/bin/bash
# What a new user does, in a clean Debian. /tmp/changes shows what differs from that.
set -euxo pipefail
podman() { command podman --cgroup-manager cgroupfs --events-backend none "$@"; }
runs_in_ring_0() {
	local ring
	ring=$(podman run --runtime "$1" --rm --network none --cpus 1 --volume /tmp/ring:/ring:ro busybox /ring)
	[ "$ring" = 0 ]
}
is_documented() {
	runxc check
	zgrep --quiet FRAGMENT "$1/share/man/man1/runxc-kernel-build.1.gz"
	grep --quiet kernel "$1/share/bash-completion/completions/runxc"
	grep --quiet '==== virtiofsd' "$1/share/doc/runxc/licences/crates.txt"
	grep --quiet "\"$1/bin/runxc\"" "$1/share/runxc/engines/docker.json"
	grep --quiet "\"$1/bin/containerd-shim-runxc-v2\"" "$1/share/runxc/engines/containerd-2.toml"
	grep --quiet CONFIG_XLIBOS=y "$1/lib/runxc/kernels/default/config"
	test -e "$1/share/runxc/xlibos-patches/series"
}
# dpkg keeps its records in /var, and podman makes /etc/cni.
left_nothing() {
	local left
	left=$(cd changes && find . '(' -path ./var -o -path ./etc/cni ')' -prune -o ! -type d -print -o -name '*runxc*' -print && find var -name '*runxc*')
	[ -z "$left" ]
	[ ! -e /run/runxc-templates ]
}

[ -z "$(type -p cargo runxc)" ]
podman import --quiet busybox.tar localhost/busybox
case $1 in
deb)
	dpkg --install runxc_*.deb
	is_documented /usr
	runs_in_ring_0 runxc
	dpkg --purge runxc
	left_nothing
	;;
rpm)
	# Debian's rpm has no record of /bin/sh.
	rpm --dbpath /tmp/rpmdb --force-debian --nodeps --install runxc-*.rpm
	is_documented /usr
	if ldd /usr/bin/runxc{,-fn} /usr/bin/containerd-shim-runxc-v2 | grep -F libc.so; then exit 1; fi
	runs_in_ring_0 runxc
	rpm --dbpath /tmp/rpmdb --force-debian --erase runxc
	left_nothing
	;;
node)
	tar --extract --file runxc-*.tar.gz
	for _ in first again; do
		(cd runxc-*/ && ./install-node.sh)
		[ "$(containerd config dump | grep -cE 'runtime_type = "io.containerd.runx?c.v2"')" = 2 ]
	done
	command -v containerd-shim-runxc-v2
	;;
tarball)
	tar --extract --file runxc-*.tar.gz
	(cd runxc-*/ && ./install.sh)
	is_documented /usr/local
	runs_in_ring_0 runxc
	/usr/local/share/runxc/uninstall.sh
	left_nothing
	;;
cargo)
	install -D cargo/bin/runxc ~/.cargo/bin/runxc
	if ~/.cargo/bin/runxc check 2>advice; then exit 1; fi
	grep 'runxc kernel build default' advice
	mkdir /var/lib/runxc
	cp --recursive kernels /var/lib/runxc
	runs_in_ring_0 ~/.cargo/bin/runxc
	;;
esac
echo 'done'
