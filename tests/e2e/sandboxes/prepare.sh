#!/bin/bash
# Installs E2B's SDKs, in the versions whose requests runxc-fn is written for.
set -euo pipefail
javascript=e2b@2.52.0
requirements=$(dirname "$0")/requirements.txt

if ! cmp --quiet "$requirements" python/requirements.txt; then
	rm -rf python
	/usr/bin/python3 -m pip install --quiet --root-user-action=ignore --target python --requirement "$requirements"
	cp "$requirements" python
fi
if [ ! -e "$javascript" ]; then
	npm install --silent --ignore-scripts --no-package-lock --no-save --prefix . "$javascript"
	touch "$javascript"
fi
# Node.js looks for modules beside a script.
cp "$(dirname "$0")/sdk.mjs" .
