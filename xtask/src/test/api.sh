#!/bin/bash
# Compiles the programs and tests of each release against this checkout's libraries.
set -euo pipefail
checkout=$PWD

# check COMMIT LIBRARY...: puts this checkout's in place of these directories.
check() {
	local tree=$checkout/target/api/$1 library
	rm -rf "$tree"
	mkdir -p "$tree"
	git archive "$1" | tar --extract --touch --directory "$tree"
	cp Cargo.lock "$tree"
	for library in "${@:2}"; do
		sed -i "\|^ *\"$library\",|d" "$tree/Cargo.toml"
		find "$tree" -name Cargo.toml -exec sed -i -E \
			"s|path = \"([^\"]*/)?${library##*/}\"|path = \"$checkout/$library\"|" {} +
		rm "$tree/$library/Cargo.toml"
	done
	"${CARGO:-cargo}" check --quiet --manifest-path "$tree/Cargo.toml" --target-dir target/api/target \
		--workspace --no-default-features --lib --bins --tests
}

lower=(vmm guest-init/netlink guest-init/protocol oci-runtime/kernel)
while read -r commit; do
	# The release's lifecycle library is the main user of the others.
	check "$commit" "${lower[@]}"
	check "$commit" "${lower[@]}" oci-runtime/lifecycle

	# The users of abom's library, and the VMM's example, are inside those packages.
	tree=$checkout/target/api/$commit
	cp -r abom/Cargo.toml abom/build.rs abom/core "$tree/abom"
	find abom/src -type f ! -name main.rs -exec cp --parents {} "$tree" ';'
	sed -i "s|path = \"\.\./|path = \"$checkout/|; /^\[dev-dependencies\]/a fastrand = \"2\"" "$tree/abom/Cargo.toml"
	mkdir -p "$tree/oci-runtime/runxc/examples"
	cp "$tree/vmm/examples/boot.rs" "$tree/oci-runtime/runxc/examples"
	sed -i "/^\[dependencies\]/a runxc-vmm = { path = \"$checkout/vmm\" }" "$tree/oci-runtime/runxc/Cargo.toml"
	"${CARGO:-cargo}" check --quiet --manifest-path "$tree/Cargo.toml" --target-dir target/api/target \
		--workspace --no-default-features --bins --tests --examples
done <tests/e2e/upgrade/releases
