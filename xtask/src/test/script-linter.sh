#!/bin/bash
# Usage: script-linter.sh ruff|eslint CACHE FILE... Fetches the linter, and runs it.
set -euo pipefail
name=$1 cache=$2
shift 2

if [ "$name" = ruff ]; then
	version=0.17.8
	dir=$cache/ruff-$version
	[ -x "$dir/bin/ruff" ] || /usr/bin/python3 -m pip install --quiet --root-user-action=ignore --target "$dir" "ruff==$version"
	"$dir/bin/ruff" check --quiet --no-cache "$@"
else
	version=9.9.1
	dir=$cache/eslint-$version
	if [ ! -e "$dir/config.cjs" ]; then
		npm install --silent --ignore-scripts --prefix "$dir" "eslint@$version" "@eslint/js@$version"
		echo 'module.exports = [require("@eslint/js").configs.recommended];' >"$dir/config.cjs"
	fi
	"$dir/node_modules/.bin/eslint" --config "$dir/config.cjs" "$@"
fi
