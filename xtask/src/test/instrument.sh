#!/bin/sh
# Runs rustc with libFuzzer's coverage counters, for RUSTC_WORKSPACE_WRAPPER.
case "$*" in
*'--crate-name build_script_'* | *'--crate-name runxc_fuzz '*) exec "$@" ;;
esac
# Programs without a fuzz target are linked without libFuzzer, and never run.
exec "$@" -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
	-Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
	-Cllvm-args=-sanitizer-coverage-trace-compares -Clink-arg=-Wl,--unresolved-symbols=ignore-all \
	-Clink-arg=-Wl,--wrap=__sanitizer_cov_trace_pc
