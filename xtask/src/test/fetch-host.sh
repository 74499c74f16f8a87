#!/bin/bash
# Puts the kernel or the containerd that $1 names into the cache, and prints its path.
set -euo pipefail
dir=$RUNXC_CACHE/hosts/$1

# Usage: newest SUITE PATTERN
newest() { "$DEBIAN" "$1" apt-cache search --names-only "$2" | cut -d' ' -f1 | sort --version-sort | tail -n 1; }
containerd_of() {
	"$DEBIAN" "$1" apt-get download containerd
	dpkg-deb --extract ./*.deb .
	rm ./*.deb
}

if [ ! -e "$dir" ]; then
	rm -rf "$dir.partial"
	mkdir -p "$dir.partial"
	cd "$dir.partial"
	case $1 in
	linux-6.1)
		"$DEBIAN" bookworm apt-get download "$(newest bookworm '^linux-image-6\.1\.0-[0-9]*-cloud-amd64-unsigned$')"
		;;
	linux-newest)
		modules=$(newest trixie-backports '^linux-modules-[0-9][^-]*-cloud-amd64$')
		"$DEBIAN" trixie-backports apt-get download "$modules" "${modules/modules/binary-unsigned}"
		;;
	containerd-1.7) containerd_of trixie ;;
	containerd-2) containerd_of sid ;;
	esac
	mv "$dir.partial" "$dir"
fi
case $1 in
linux-*) find "$dir" -name '*unsigned*.deb' ;;
*) echo "$dir/usr/bin" ;;
esac
