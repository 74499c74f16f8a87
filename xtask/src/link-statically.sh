#!/bin/sh
# Stands before rustc, and links programs statically. RUSTFLAGS would compile every crate again.
case "$*" in
# Cargo's questions to rustc have the second name.
*'--crate-name build_script_'* | *'--crate-name ___'*) ;;
*'--crate-type bin'*) set -- "$@" -C target-feature=+crt-static ;;
esac
exec "$@"
