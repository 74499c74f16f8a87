#!/bin/bash
# Builds the validation suite of the OCI's runtime-tools, and an empty PostgreSQL database.
set -euo pipefail
[ "$RUNXC_FULL" = 1 ] || exit 0

initdb=$(find /usr/lib/postgresql -name initdb 2>/dev/null | sort --version-sort | tail -n 1) || true
rm -rf database
if [ -n "$initdb" ]; then
	scratch=$(mktemp --directory)
	as_user=()
	if [ "$EUID" = 0 ]; then
		chown nobody "$scratch"
		as_user=(setpriv --reuid=nobody)
	fi
	(cd / && "${as_user[@]}" "$initdb" --no-sync --no-locale --data-checksums --auth=trust --username=test "$scratch") >/dev/null
	cp --recursive "$scratch" database
	rm -rf "$scratch"
fi

module=github.com/opencontainers/runtime-tools@v0.9.1-0.20250523060157-0ea5ed0382a2
sum=h1:2xZEHOdeQBV6PW8ZtimN863bIOl7OCW/X10K0cnxKeA=
[ "$(cat built 2>/dev/null)" != "$module" ] || exit 0

export CGO_ENABLED=0 GOFLAGS='-mod=mod -buildvcs=false'
download=$(go mod download -json "$module")
grep --quiet --fixed-strings "\"Sum\": \"$sum\"" <<<"$download"
rm -rf source validation
cp --recursive --no-preserve=mode "$(sed -n 's/.*"Dir": "\(.*\)",/\1/p' <<<"$download")" source
rm -rf source/vendor

# It gives a container 5 or 10 seconds to end, too little on an emulated machine under load.
sed -i '/^func WaitingForStatus/a if status == LifecycleStatusStopped { retryTimeout *= 9 }' source/validation/util/test.go
(
	cd source
	go build -ldflags '-s -w' -o ../runtimetest ./cmd/runtimetest
	go build -ldflags '-s -w' -o ../validation/ ./validation/...
)
cp source/rootfs-amd64.tar.gz .
rm -rf source
echo "$module" >built
