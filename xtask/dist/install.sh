#!/bin/sh
# Usage: install.sh [PREFIX]. Installs runxc below PREFIX, /usr/local by default, and registers it
# with podman. PREFIX/share/runxc/uninstall.sh removes what this made.
set -eu
umask 022
prefix=$(realpath --canonicalize-missing "${1:-/usr/local}")
case $prefix in
*[!A-Za-z0-9/._+@-]*)
	echo "install.sh: the prefix may hold only letters, digits and /._+@-" >&2
	exit 1
	;;
esac
drop_ins=/etc/containers/containers.conf.d
templates=/run/runxc-templates
if [ "$(id -u)" != 0 ]; then
	drop_ins=${XDG_CONFIG_HOME:-$HOME/.config}/containers/containers.conf.d
	templates=${XDG_RUNTIME_DIR:-/run/user/$(id -u)}/runxc-templates
fi
uninstall=$prefix/share/runxc/uninstall.sh
cd "$(dirname "$0")"

[ ! -x "$uninstall" ] || "$uninstall"
# The commands that undo each step, last step first.
undo=
trap 'sh -c "$undo"' EXIT
trap 'exit 1' HUP INT TERM
record() {
	undo="$1 '$(printf %s "$2" | sed "s/'/'\\\\''/g")'
$undo"
}
make_dir() {
	[ ! -d "$1" ] || return 0
	make_dir "$(dirname "$1")"
	mkdir "$1"
	record 'rmdir --ignore-fail-on-non-empty' "$1"
}
claim() {
	make_dir "$(dirname "$1")"
	record 'rm -f' "$1"
}

files=$(find bin lib share -type f)
for file in $files; do
	claim "$prefix/$file"
	cp --remove-destination "$file" "$prefix/$file"
done
sed -i "s|/usr/bin/\([a-z-]*runxc\)|$prefix/bin/\1|" "$prefix"/share/runxc/engines/*
sed -i "s|/usr/|$prefix/|" "$prefix/lib/systemd/system/runxc-fn.service"
claim "$drop_ins/50-runxc.conf"
ln -sf "$prefix/share/runxc/engines/podman.conf" "$drop_ins/50-runxc.conf"

claim "$uninstall"
# Only now, so that a failed installation leaves them.
record 'rm -rf' "$templates"
printf '#!/bin/sh\n%s' "$undo" >"$uninstall"
chmod 755 "$uninstall"
undo=
echo "runxc is installed. Try: $prefix/bin/runxc check"
