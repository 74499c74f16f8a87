#!/bin/bash
# Debian 12 has Podman 4.3. A full run also takes Podman 5 from conda-forge, if micromamba is there.
set -euo pipefail

prefix=$RUNXC_CACHE/podman5
if [ "$RUNXC_FULL" = 1 ] && [ ! -x "$prefix/bin/podman" ] && command -v micromamba >/dev/null; then
	micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge 'podman>=5,<6' >&2
fi
if [ -x "$prefix/bin/podman" ]; then
	ln -sfn "$prefix" podman5
fi
