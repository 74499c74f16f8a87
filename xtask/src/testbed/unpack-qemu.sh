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
qemu=usr/bin/qemu-system-x86_64

# VMRUN injects an interrupt, but also leaves it in cs->exception_index. If QEMU then pauses the
# CPU before the next exception, the guest gets it again, even with interrupts off, and hangs or
# triple-faults. Overwrite that store, the last six of these bytes of 10.0.2, with a no-op.
store='\x41\x0f\xb6\xf4\x44\x89\xab\xe0\x33\x00\x00\x89\xb3\x10\xd7\xff\xff'
place=$(LC_ALL=C grep --text --only-matching --byte-offset --perl-regexp "$store" $qemu | cut -d: -f1) || true
if [[ $place =~ ^[0-9]+$ ]]; then
	printf '\x66\x0f\x1f\x44\x00\x00' | dd of=$qemu bs=1 seek=$((place + 11)) conv=notrunc status=none
else
	echo "xtask: this build of QEMU is not the one that xtask can mend, so guests may hang now and then" >&2
fi
$qemu --version >/dev/null
