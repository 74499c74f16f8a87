#!/bin/bash
# Usage: prepare-bochs.sh VMLINUZ KERNEL-OPTIONS ADDRESS INSTRUCTIONS-PER-SECOND
# Makes the tap, and beside `initramfs` a disc to boot and Bochs's settings.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

ip tuntap add tap0 mode tap
ip address add "$3/30" dev tap0
ip link set tap0 up

mkdir disc
mv initramfs disc
cp "$1" /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
# With two CPUs it does not boot on MWAIT. A reboot by a triple fault ends Bochs.
echo "default vmlinuz initrd=initramfs $2 idle=halt reboot=t" >disc/isolinux.cfg
xorriso -as mkisofs -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc 2>/dev/null

cat >bochsrc <<END
display_library: nogui
cpu: model=corei7_skylake_x, count=2, ips=$4, quantum=32, reset_on_triple_fault=0
memory: guest=2048, host=2048
romimage: file=/usr/share/bochs/BIOS-bochs-latest
vgaromimage: file=/usr/share/seabios/vgabios-isavga.bin
clock: sync=none, time0=utc
pci: enabled=1, chipset=i440fx, slot1=e1000
e1000: enabled=1, mac=52:54:00:00:00:01, ethmod=tuntap, ethdev=/dev/net/tun:tap0
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=/dev/stdout
speaker: enabled=0
info: action=ignore
error: action=ignore
panic: action=fatal
END
