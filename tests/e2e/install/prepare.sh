#!/bin/bash
# Makes a clean Debian root with podman, the packages, and what `cargo install` leaves behind.
set -euo pipefail
[ "$RUNXC_FULL" = 1 ] && [ "$EUID" = 0 ] && command -v mmdebstrap >/dev/null || exit 0
checkout=$(cd "$(dirname "$0")/../../.." && pwd)
# Left to find the source as they would for a user, the builds find the kernel in the cache.
unset RUNXC_KERNEL_SOURCE

root=$RUNXC_CACHE/clean-debian-2
if [ ! -e "$root" ]; then
	rm -rf "$root.partial"
	mmdebstrap --quiet --variant=apt --include=containerd,podman,rpm \
		"$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)" "$root.partial"
	mv "$root.partial" "$root"
fi
ln -sfn "$root" debian

rm -rf files clone
mkdir files
(cd "$checkout" && cargo xtask dist) | xargs cp --target-directory files

git clone --quiet "$checkout" clone
# Cargo takes what it has built from a git checkout to be fresh, even if that was another commit's.
build=$checkout/target/install
cargo clean --quiet --manifest-path clone/Cargo.toml --workspace --release --target-dir "$build"
cargo install --git "file://$PWD/clone" --root files/cargo --target-dir "$build" runxc
rm -rf clone
echo "kernel_folder = '$PWD/files/kernels'" >settings.toml
RUNXC_CONFIG=settings.toml files/cargo/bin/runxc kernel build
