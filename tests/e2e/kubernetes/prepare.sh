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

# The last release for Debian 12's containerd, and the one for containerd 2.
for version in v1.26.1 v1.34.0; do
	critest=$RUNXC_CACHE/critest-$version
	if [ ! -x "$critest" ] && command -v go >/dev/null; then
		export CGO_ENABLED=0 GOFLAGS='-mod=mod -buildvcs=false'
		module=sigs.k8s.io/cri-tools
		[ $version != v1.26.1 ] || module=github.com/kubernetes-sigs/cri-tools
		download=$(go mod download -json "$module@$version")
		rm -rf source
		cp --recursive --no-preserve=mode "$(sed -n 's/.*"Dir": "\(.*\)",/\1/p' <<<"$download")" source
		rm -rf source/vendor
		(cd source && go test -c -vet=off -ldflags '-s -w' -o "$critest" ./cmd/critest)
		rm -rf source
	fi
	if [ -x "$critest" ]; then
		ln -sfn "$critest" .
	fi
done
