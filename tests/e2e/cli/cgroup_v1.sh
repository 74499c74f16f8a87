#!/bin/bash
# Runs the container $1 where /sys/fs/cgroup holds v1 hierarchies. A controller can be in one
# hierarchy only, so those that v2 is using are left out.
set -euxo pipefail
id=$1
top=/sys/fs/cgroup

mount -t tmpfs cgroups $top
mounted=()
for controller in freezer cpuacct memory cpu cpuset pids; do
	mkdir $top/$controller
	if mount -t cgroup -o $controller cgroup $top/$controller; then
		mounted+=("$controller")
	fi
done
has() { [ -e "$top/$1/cgroup.procs" ]; }
has memory || sed -i 's/"memory":{[^}]*}/"memory":null/' config.json
has cpu || sed -i 's/"cpu":{[^}]*}/"cpu":null/' config.json

runxc --root state run --detach "$id"
for controller in "${mounted[@]}"; do
	[ "$(wc -l <"$top/$controller/$id/cgroup.procs")" = 2 ]
done
if has memory; then
	[ "$(<"$top/memory/$id/memory.limit_in_bytes")" -lt $((192 << 20)) ]
fi
if has cpu; then
	runxc --root state update --cpu-quota 90000 "$id"
	[ "$(<"$top/cpu/$id/cpu.cfs_quota_us")" = 90000 ]
fi
runxc --root state pause "$id"
[ "$(<"$top/freezer/$id/freezer.state")" = FROZEN ]
runxc --root state delete --force "$id"
[ -z "$(find $top -name "$id")" ]
echo "checked ${mounted[*]}"
