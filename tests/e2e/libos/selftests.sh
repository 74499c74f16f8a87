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
	# As root, this one insists on hugetlbfs.
	user=
	[ "$name" != protection_keys ] || user='setpriv --reuid=65534'
	# shellcheck disable=SC2086 # Each is a list of words.
	timeout -s KILL 600 $user "./$name" $arguments </dev/null >output 2>&1
	status=$?
	cat output
	printf '\n== %s %s\n' "$name" "$status"
done <commands
