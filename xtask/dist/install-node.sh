#!/bin/sh
# Installs runxc on a Kubernetes node, and adds it to containerd's configuration. Repeatable.
set -eu
config=/etc/containerd/config.toml
engines=/usr/local/share/runxc/engines

"$(dirname "$0")/install.sh" /usr/local
/usr/local/bin/runxc check
knows() { containerd --config "$1" config dump | grep --quiet "containerd\.runtimes\.$2]"; }
if [ -e $config ] && knows $config runxc; then
	exit
fi

mkdir -p "${config%/*}"
new=$config.runxc
trap 'rm -f $new' EXIT
if [ -e $config ]; then
	cat $config
else
	containerd config default | grep '^version'
fi >$new
case $(sed -n 's/^ *version *= *\([0-9]*\).*/\1/p' $new | head -n 1) in
2) snippet=$engines/containerd.toml ;;
'' | 1)
	echo "install-node.sh: $config has no version of 2 or later; see 'containerd config migrate'" >&2
	exit 1
	;;
*) snippet=$engines/containerd-2.toml ;;
esac
{ echo && sed -n '/^\[/,$p' "$snippet"; } >>$new
# A file that names one runtime may lose the default one.
if ! knows $new runc; then
	sed -n '/^\[\|^runtime_type/{s/runxc/runc/;p}' "$snippet" >>$new
fi
knows $new runxc
[ ! -e $config ] || cp -p $config $config.before-runxc
mv $new $config
if [ -d /run/systemd/system ]; then
	systemctl restart containerd
else
	echo "Restart containerd to finish."
fi
