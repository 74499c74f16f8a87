#!/bin/bash
# For start_engine.sh. Runs a web server on a published port, execs into it and stops it.
# shellcheck disable=SC2154 # that sets the variables
limits=(--memory 128m --cpus 1)
[ "$who" = root ] || limits=()
network=()
if [[ $name = docker* ]]; then
	engine network create backend >/dev/null
	network=(--network backend)
fi
server='mkdir /www; echo hello >/www/index.html; httpd -p 80 -h /www; trap "exit 3" TERM; sleep 9999 & wait'
ports=(--publish 127.0.0.1:8080:80)
[ "$name $who" != 'podman5 user' ] || ports+=(--publish '[::1]:8080:80')
run=(run --runtime runxc "${limits[@]}" "${network[@]}")
engine "${run[@]}" --detach --name web --volume "$work/volume:/v" "${ports[@]}" localhost/web sh -ec "$server" >/dev/null
[ "$(fetch)" = hello ]
if [ "$name $who" = 'podman5 user' ]; then
	[ "$(fetch '[::1]')" = hello ]
fi

engine exec web sh -ec 'grep calls_trapped /proc/xlibos/stats; pidof httpd; echo changed >/www/index.html' >&2
[ "$(fetch)" = changed ]
[ "$(engine exec --tty --user 7 web sh -c 'test -t 1 && id -u')" = $'7\r' ]
"${as[@]}" ssh-agent -a "$work/volume/agent" >/dev/null
[ "$(engine exec web sh -c '/v/unix_client /v/agent && echo ended')" = ended ]
engine cp web:/www/index.html - | tar --extract --to-stdout | grep -x changed >&2
if [[ $name = docker* ]]; then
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
