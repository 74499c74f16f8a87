#!/bin/bash
# Boots a systemd with nothing but D-Bus in a cgroup of its own, and runs the container $1 on it.
set -euxo pipefail
id=$1
cgroup=/sys/fs/cgroup/systemd-$id

mkdir "$cgroup"
boot() {
	# shellcheck disable=SC2016 # for the inner shell to expand
	exec unshare --mount --pid --fork --mount-proc \
		sh -ec 'echo $$ >"$0/cgroup.procs"; exec unshare --cgroup sh -ec "$1"' "$cgroup" '
		umount /sys/fs/cgroup
		mount -t cgroup2 cgroup2 /sys/fs/cgroup
		mount -t tmpfs run /run
		units=/run/units
		mkdir $units
		printf "[Unit]\nDefaultDependencies=no\n[Socket]\nListenStream=/run/dbus/system_bus_socket\n" >$units/dbus.socket
		printf "[Unit]\nDefaultDependencies=no\nRequires=dbus.socket\nAfter=dbus.socket\n[Service]\nExecStart=%s\n" \
			"/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile" >$units/dbus.service
		export container=test SYSTEMD_UNIT_PATH=$units SYSTEMD_GENERATOR_PATH=$units/none
		exec /lib/systemd/systemd --unit=dbus.service --log-target=null --show-status=no'
}
boot &
end() {
	echo 1 >"$cgroup/cgroup.kill"
	until find "$cgroup" -depth -type d -delete; do sleep 1; done
}
trap end EXIT

inside() { nsenter --target "$(pgrep --parent $!)" --mount --pid --cgroup --wdns="$PWD" "$@"; }
until inside busctl status org.freedesktop.systemd1 >/dev/null; do sleep 1; done
unit=test-$id.scope
property() { inside systemctl show --value --property "$1" "$unit"; }
runtime() { inside runxc --root state --systemd-cgroup "$@"; }

for round in first again; do
	# Either socket must do without the other.
	if [ $round = first ]; then
		inside mv /run/dbus /run/hidden
	else
		inside sh -c 'mv /run/hidden /run/dbus; rm /run/systemd/private'
	fi
	runtime run --detach "$id"
	[ "$(property ActiveState)" = active ]
	[ "$(wc -l <"$cgroup/machine.slice/$unit/cgroup.procs")" = 2 ]
	[ "$(property MemoryMax)" -lt $((192 << 20)) ]
	runtime update --cpu-quota 90000 "$id"
	[ "$(property CPUQuotaPerSecUSec)" = 900ms ]
	[ "$(runtime exec "$id" echo $round)" = $round ]
	runtime delete --force "$id"
	[ "$(property LoadState)" = not-found ]
done

# A container without a limit is sized by that of its slice.
sed -i 's/"memory":{[^}]*}/"memory":null/' config.json
inside systemctl set-property --runtime machine.slice MemoryMax=200M
runtime run --detach "$id"
[ "$(runtime exec "$id" grep MemTotal /proc/meminfo | tr -cd 0-9)" -lt $((250 << 10)) ]
runtime delete --force "$id"
