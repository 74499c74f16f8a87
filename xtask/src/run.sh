#!/bin/sh
# The container of `cargo xtask run`. Arguments are further options for `podman run`.
set -eux
podman --runtime runxc run --rm --network none "$@" --volume "$PWD/target/programs/hello:/hello:ro" busybox /hello
