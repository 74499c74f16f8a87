#!/bin/sh
# Installs the named packages. Their services neither start now nor at the next boot.
set -eu

policy=/usr/sbin/policy-rc.d
preset=/run/systemd/system-preset/00-runxc-xtask.preset
own_policy=
trap 'rm -f $preset $own_policy' EXIT
trap 'exit 1' HUP INT TERM

if [ ! -e $policy ]; then
	own_policy=$policy
	printf '#!/bin/sh\nexit 101\n' >$policy
	chmod 755 $policy
fi
mkdir -p "${preset%/*}"
echo 'disable *' >$preset

export DEBIAN_FRONTEND=noninteractive
apt-get update -qq || echo 'xtask: going on with the package lists at hand' >&2
apt-get install -qq --no-install-recommends --no-remove -o DPkg::Lock::Timeout=600 "$@"
