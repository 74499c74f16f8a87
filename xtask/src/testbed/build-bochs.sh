#!/bin/bash
# Builds Debian 13's Bochs, without a window, as `bochs` in the current directory.
set -euo pipefail

"$DEBIAN" trixie apt-get source --download-only bochs
mkdir source
tar --extract --file bochs_*.orig.tar.* --directory source --strip-components 1
cd source

# Usage: change FILE PATTERN REPLACEMENT
change() {
	grep --quiet -- "$2" "$1" || {
		echo "xtask: this source of Bochs lacks '$2' in $1" >&2
		exit 1
	}
	sed --in-place "s|$2|$3|" "$1"
}

# The tap is polled for one frame at a time, and all files come through it.
change iodev/network/eth_tuntap.cc 'rx_timer_handler, 1000,' 'rx_timer_handler, 100,'
# While all CPUs are halted, sleep until the next timer, so that idle time passes as it does outside.
change main.cc 'if (n == 0) n = quantum;' 'static bool busy; if (n == 0) n = quantum; else busy = true;'
change main.cc 'BX_TICKN(executed / BX_SMP_PROCESSORS);' 'if (!busy) { \
	Bit32u idle = bx_pc_system.getNumCpuTicksLeftNextEvent(); \
	usleep(idle / '"$INSTRUCTIONS_PER_MICROSECOND"'); \
	executed = idle * BX_SMP_PROCESSORS; \
} busy = false; &'
# Only the loop for one CPU commits RIP after an exception. With two, a VM exit at the handler's first
# instruction goes back to the old RIP, on the new stack.
change main.cc 'BX_CPU(processor)->icount++;' '& BX_CPU(processor)->prev_rip = BX_CPU(processor)->get_rip(); \
	BX_CPU(processor)->speculative_rsp = false;'
# That loop keeps the running CPU's number in a local, which longjmp() does not preserve.
change main.cc 'Bit32u executed = 0, processor = 0;' 'static &'
# Changing CPUs after every few instructions is slow.
change main.cc 'BX_CPU(processor)->cpu_run_trace();' 'for (int left = 8; left--;) { & if (BX_CPU(processor)->activity_state) break; }'
# A guest that is entered with IF clear would keep the host's interrupts out too.
change cpu/vmx.cc 'in_vmx_guest = true;' '& handleInterruptMaskChange();'

{
	CXXFLAGS=-O2 ./configure --with-nogui --disable-docbook --disable-readline --disable-debugger-gui \
		--enable-x86-64 --enable-smp --enable-vmx=2 --enable-avx --enable-evex --enable-pci --enable-e1000 \
		--enable-repeat-speedups --enable-fast-function-calls
	make -j "$(nproc)" bochs
} >build.log 2>&1 || {
	tail -n 30 build.log >&2
	exit 1
}
mv bochs ..
cd ..
rm -rf source bochs_*
