#!/bin/bash
# In a privileged container, $ENGINE builds an image and serves a page from it on a published port.
set -eu
mkdir -p /run /var/tmp /etc/containers /context

# As the images of these engines do: a cgroup with children can hold no process.
mkdir /sys/fs/cgroup/init
echo $$ >/sys/fs/cgroup/init/cgroup.procs
echo '+cpu +cpuset +io +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control

if [ "$ENGINE" = docker ]; then
	# dockerd gives a containerd of its own less time to start than the testbed needs.
	containerd >/containerd.log 2>&1 &
	until ctr version >/dev/null 2>&1; do
		kill -0 $!
		sleep 2
	done
	dockerd >/dockerd.log 2>&1 &
	trap '[ $? = 0 ] || tail -n 40 /dockerd.log >&2' EXIT
	until docker version >/dev/null 2>&1; do
		kill -0 $!
		sleep 2
	done
	docker info --format '{{.Driver}}' | sed 's/2$//'
else
	echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/etc/containers/policy.json
	printf '[storage]\ndriver = "overlay"\n' >/etc/containers/storage.conf
	printf 'graphroot = "/var/lib/containers"\nrunroot = "/run/containers"\n' >>/etc/containers/storage.conf
	printf '[network]\ndefault_subnet = "10.99.0.0/24"\n' >/etc/containers/containers.conf
	podman info --format '{{.Store.GraphDriverName}}'
fi

"$ENGINE" import /busybox.tar localhost/base >&2
cat >/context/Dockerfile <<-'END'
	FROM localhost/base
	RUN mkdir /www && echo built >/www/index.html && rm /bin/vi
END
"$ENGINE" build --tag localhost/web /context >&2
"$ENGINE" run --detach --name web --publish 8080:80 localhost/web httpd -f -h /www >&2
address=$(/usr/bin/ip -brief -4 address show eth0 | sed 's/.* \([0-9.]*\)\/.*/\1/')
curl --silent --show-error --retry 20 --retry-all-errors "http://$address:8080/"

# A patched site is a jump into the kernel, which only ring 0 can make.
# shellcheck disable=SC2016 # for the inner shell to expand
"$ENGINE" exec web sh -c 'test ! -e /bin/vi || exit
	for _ in $(seq 2000); do : </dev/null; done
	grep -q abom /proc/$$/maps && echo ring 0'
