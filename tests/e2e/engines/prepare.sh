#!/bin/bash
# Debian 12 has Podman 4.3 and Docker 20.10. A full run also takes Podman 5 from conda-forge, if
# micromamba is there, and Docker 28, Compose and pasta from later releases of Debian.
set -euo pipefail

prefix=$RUNXC_CACHE/podman5
if [ "$RUNXC_FULL" = 1 ] && [ ! -x "$prefix/bin/podman" ] && command -v micromamba >/dev/null; then
	micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge 'podman>=5,<6' >&2
fi
if [ -x "$prefix/bin/podman" ]; then
	ln -sfn "$prefix" podman5
fi

newer=$RUNXC_CACHE/newer-engines
if [ "$RUNXC_FULL" = 1 ] && [ ! -e "$newer" ] && [ -e /etc/debian_version ]; then
	rm -rf "$newer.partial"
	mkdir -p "$newer.partial/passt"
	(
		cd "$newer.partial"
		"$DEBIAN" sid apt-get download containerd docker.io docker-cli docker-compose
		for package in ./*.deb; do
			dpkg-deb --extract "$package" .
		done
		# Its package needs a newer glibc.
		"$DEBIAN" trixie apt-get source --download-only passt
		tar --extract --file passt_*.orig.tar.* --directory passt --strip-components 1
		make --silent --directory passt passt >&2
		cp passt/passt usr/bin/pasta
		rm -rf ./*.deb passt*
	)
	mv "$newer.partial" "$newer"
fi
if [ -e "$newer" ]; then
	ln -sfn "$newer/usr" newer
fi
