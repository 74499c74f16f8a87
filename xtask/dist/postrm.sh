#!/bin/sh
# What `runxc kernel build` made can be made again, but the kernels go only with a purge.
set -eu
case $1 in
remove) rm -rf /run/runxc-templates /var/cache/runxc ;;
purge) rm -rf /run/runxc-templates /var/cache/runxc /var/lib/runxc /etc/runxc ;;
esac
