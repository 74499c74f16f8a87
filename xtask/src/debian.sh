#!/bin/bash
# Usage: debian.sh SUITE apt-get|apt-cache ARGUMENT...
# Runs apt on another release of Debian, to download from it. It gets lists of its own in
# $RUNXC_CACHE, so this machine's sources and packages stay as they are.
set -euo pipefail
suite=$1 program=$2
dir=$RUNXC_CACHE/apt/$suite

options=(-qq -o "APT::Sandbox::User=$(id -un)" -o "Dir::Cache=$dir" -o "Dir::State::Lists=$dir/lists"
	-o "Dir::State::status=$dir/status" -o "Dir::Etc::SourceList=$dir/sources.list" -o Dir::Etc::SourceParts=-)
mkdir -p "$dir/lists/partial"
exec 3>"$dir/lock"
flock 3
if [ -z "$(find "$dir" -maxdepth 1 -name updated -mmin -60)" ]; then
	for type in deb deb-src; do
		echo "$type [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian $suite main"
	done >"$dir/sources.list"
	touch "$dir/status"
	apt-get "${options[@]}" update >&2
	touch "$dir/updated"
fi
"$program" "${options[@]}" "${@:3}"
