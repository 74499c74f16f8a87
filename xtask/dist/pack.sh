#!/bin/bash
# Usage: pack.sh WORK OUT VERSION, in the checkout. WORK/prefix holds the programs and the kernel.
set -euo pipefail
work=$1 out=$2 version=$3
prefix=$work/prefix
share=$prefix/share
umask 022

put() { install -D --mode=644 --target-directory="$1" "${@:2}"; }
complete_for() {
	mkdir -p "$share/${2%/*}"
	"$prefix/bin/runxc" completions "$1" >"$share/$2"
}

put "$share/doc/runxc" README.md SECURITY.md
cp --recursive docs "$share/doc/runxc"
put "$share/doc/runxc/licences" LICENSE
cp xlibos-patches/LICENSE "$share/doc/runxc/licences/GPL-2.0"
cp xtask/dist/copyright "$share/doc/runxc"
put "$share/runxc/abom/core" abom/core/*
cp --recursive xlibos-patches "$share/runxc"
put "$share/runxc/engines" xtask/dist/engines/*
put "$prefix/lib/systemd/system" xtask/dist/runxc-fn.service
put "$share/man/man1" xtask/dist/abom.1
"$prefix/bin/runxc" man-pages "$share/man/man1"
gzip --no-name "$share"/man/man1/*
complete_for bash bash-completion/completions/runxc
complete_for fish fish/vendor_completions.d/runxc.fish
complete_for zsh zsh/site-functions/_runxc

name=runxc-$version-x86_64
cp --archive "$prefix" "$work/$name"
install xtask/dist/install{,-node}.sh "$work/$name"
put "$work/$name" xtask/dist/Containerfile
tar --create --gzip --file "$out/$name.tar.gz" --directory "$work" --owner 0 --group 0 --sort name "$name"

root=$work/debian
mkdir -p "$root/DEBIAN" "$root/etc/containers/containers.conf.d"
mv "$prefix" "$root/usr"
# Unlike a configuration file, a link goes when the package is removed.
ln -s /usr/share/runxc/engines/podman.conf "$root/etc/containers/containers.conf.d/50-runxc.conf"

cp --archive "$root" "$work/rpm"
rmdir "$work/rpm/DEBIAN"
rpmbuild --quiet -bb --buildroot "$work/rpm" --define "_topdir $work/rpmbuild" --define "_rpmdir $out" \
	--define "version $version" xtask/dist/runxc.spec >&2

mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"
install xtask/dist/postrm.sh "$root/DEBIAN/postrm"
size=$(du --summarize --block-size=1K --apparent-size "$root/usr" | cut -f 1)
sed "s/@VERSION@/$version/; s/@SIZE@/$size/" xtask/dist/control >"$root/DEBIAN/control"
(cd "$root" && find usr -type f -print0 | sort --zero-terminated | xargs --null md5sum >DEBIAN/md5sums)
dpkg-deb --root-owner-group -Zgzip --build "$root" "$out/runxc_${version}_amd64.deb"
