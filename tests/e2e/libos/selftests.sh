#!/bin/sh
# Runs the kernel's selftests in a container. Prints each one's output, then `== NAME STATUS`.
cp -R /selftests /tmp/
cd /tmp/selftests || exit

# What execveat expects around it.
mkdir subdir
printf '#!/bin/bash\nexit $*\n' >script
chmod +x script
touch Makefile
if [ -e execveat ]; then
	ln -s execveat execveat.symlink
	install -m 644 execveat execveat.denatured
fi

while read -r name arguments; do
	# shellcheck disable=SC2086 # The arguments are words.
	timeout -s KILL 600 "./$name" $arguments </dev/null >output 2>&1
	status=$?
	cat output
	printf '\n== %s %s\n' "$name" "$status"
done <commands
