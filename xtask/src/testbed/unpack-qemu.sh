#!/bin/bash
# Unpacks the QEMU of Debian 12's backports into the current folder.
# apt gets lists of its own here, so this machine's sources and packages stay as they are.
set -euo pipefail

mkdir -p apt/lists/partial
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb [signed-by=$keyring] http://deb.debian.org/debian bookworm-backports main" >apt/sources.list
apt=(apt-get -qq -o "APT::Sandbox::User=$(id -un)" -o "Dir::Cache=$PWD/apt" -o "Dir::State::Lists=$PWD/apt/lists"
	-o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o Dir::Etc::SourceParts=-)
"${apt[@]}" update
"${apt[@]}" download {qemu-system-x86,qemu-system-data,seabios}/bookworm-backports
for package in ./*.deb; do
	dpkg-deb --extract "$package" .
done
rm -rf apt ./*.deb
usr/bin/qemu-system-x86_64 --version >/dev/null
