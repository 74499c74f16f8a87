#!/bin/bash
# For start_engine.sh. A Quadlet unit is started by a socket, and says when it is ready.
# shellcheck disable=SC2154 # that sets the variables
mkdir quadlets
cat >quadlets/web.container <<END
[Unit]
Requires=web.socket
[Quadlet]
DefaultDependencies=false
[Container]
Image=localhost/web
GlobalArgs=--runtime=runxc --storage-driver=overlay
Network=none
LogDriver=k8s-file
Notify=true
Volume=/usr:/usr:ro
Volume=/lib:/lib:ro
Volume=/lib64:/lib64:ro
Volume=$work/volume:/v
Exec=sh -ec 'touch /v/started; systemd-notify --no-block --ready; exec /v/unix_server inherited 2'
[Service]
Environment=CONTAINERS_CONF=$work/containers.conf
StandardOutput=append:$work/web.log
TimeoutSec=600
END
printf '[Socket]\nListenStream=%s\n' "$work/socket" >"$units/web.socket"
PODMAN=$work/podman5/bin/podman QUADLET_UNIT_DIRS=$work/quadlets podman5/libexec/podman/quadlet --no-kmsg-log "$units"
trap 'cat web.log >&2' EXIT
systemctl daemon-reload
systemctl start web.socket

[ "$(echo hello | volume/unix_client socket)" = '0 6' ]
systemctl start web
[ -e volume/started ]
[ "$(systemctl show --value --property ActiveState web)" = active ]
[ "$(volume/unix_client socket </dev/null)" = '0 0' ]
until [ "$(systemctl show --value --property ActiveState web)" = inactive ]; do
	[ "$(systemctl show --value --property Result web)" = success ]
	sleep 1
done
