#!/bin/sh
# Stands before rustc, and links programs statically. RUSTFLAGS would compile every crate again.
case "$*" in
*'--crate-name build_script_'*) ;;
*'--crate-type bin'*) set -- "$@" -C target-feature=+crt-static ;;
esac
exec "$@"
