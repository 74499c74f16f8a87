#!/bin/sh
# Runs the kernel's selftests in a container. Prints each one's output, then `== NAME STATUS`.
cp -R /selftests /tmp/
cd /tmp/selftests || exit

# cow changes the settings of huge pages.
mount -o remount,rw /sys

# What execveat expects around it.
mkdir subdir
printf '#!/bin/bash\nexit $*\n' >script
chmod +x script
touch Makefile
if [ -e execveat ]; then
	ln -s execveat execveat.symlink
	install -m 644 execveat execveat.denatured
fi

# Whether the failure in `output` is one that ring 3 has too, now and then.
is_by_chance() {
	case $1 in
	# prepare.sh has given these time enough.
	futex_wait | futex_requeue) false ;;
	# The others give their threads 10 ms, which a busy host can miss.
	futex*) true ;;
	# QEMU sets EFLAGS.RF in the frame of an INT3 that an interrupt came just before.
	sigreturn*) grep -q 'mismatch: requested 0x\(...\); got 0x10\1$' output ;;
	*) false ;;
	esac
}

while read -r name arguments; do
	case $name in
	# As root it insists on hugetlbfs.
	protection_keys) wrapper='setpriv --reuid=65534' ;;
	# Waking a tracer on another vCPU is slow under emulation, and these would run out of time.
	syscall_numbering | futex_wait | futex_requeue | breakpoint_test | seccomp_bpf) wrapper='taskset 1' ;;
	*) wrapper= ;;
	esac
	for _ in 1 2 3 4 5; do
		# shellcheck disable=SC2086 # Each is a list of words.
		timeout -s KILL 300 $wrapper "./$name" $arguments </dev/null >output 2>&1
		status=$?
		if [ $status = 0 ] || ! is_by_chance "$name"; then break; fi
	done
	cat output
	printf '\n== %s %s\n' "$name" "$status"
done <commands
