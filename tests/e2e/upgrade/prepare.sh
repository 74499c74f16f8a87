#!/bin/bash
# Builds each release from git history, and links its installed form here as COMMIT.
set -euo pipefail
[ "$RUNXC_FULL" = 1 ] || exit 0
here=$(cd "$(dirname "$0")" && pwd)

while read -r commit; do
	release=$RUNXC_CACHE/releases/$commit
	if [ ! -e "$release/stage" ]; then
		mkdir -p "$release/source"
		git -C "$here/../../.." archive "$commit" | tar --extract --touch --directory "$release/source"
		# That release's own xtask builds and stages it, with its own kernel.
		(cd "$release/source" && env -u RUNXC_KERNEL -u CARGO_TARGET_DIR cargo xtask host -- true </dev/null)
		mv "$release/source/target/stage" "$release/stage"
		rm -rf "$release/source"
	fi
	ln -sfn "$release/stage" "$commit"
done <"$here/releases"
