#!/bin/bash
# A full run takes Kubernetes from conda-forge and builds critest, if micromamba and Go are there.
set -euo pipefail
[ "$RUNXC_FULL" = 1 ] || exit 0

prefix=$RUNXC_CACHE/kubernetes
if [ ! -x "$prefix/bin/kubelet" ] && command -v micromamba >/dev/null; then
	micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge \
		kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 >&2
fi
if [ -x "$prefix/bin/kubelet" ]; then
	ln -sfn "$prefix/bin" bin
fi

# The last release for Debian 12's containerd.
module=github.com/kubernetes-sigs/cri-tools@v1.26.1
critest=$RUNXC_CACHE/critest-${module##*@}
if [ ! -x "$critest" ] && command -v go >/dev/null; then
	export CGO_ENABLED=0 GOFLAGS='-mod=mod -buildvcs=false'
	download=$(go mod download -json "$module")
	rm -rf source
	cp --recursive --no-preserve=mode "$(sed -n 's/.*"Dir": "\(.*\)",/\1/p' <<<"$download")" source
	rm -rf source/vendor
	(cd source && go test -c -vet=off -ldflags '-s -w' -o "$critest" ./cmd/critest)
	rm -rf source
fi
if [ -x "$critest" ]; then
	ln -sfn "$critest" critest
fi
