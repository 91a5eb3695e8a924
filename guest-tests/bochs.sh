#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
#
# Usage: guest-tests/bochs.sh [OPTIONS OF vm-pmu selftest]
#
# Runs `vm-pmu selftest` on kvm-intel, in Debian's kernel on the VMX that Bochs emulates.
# docs/testing.md lists the packages that it needs.

set -eu -o pipefail

vm_pmu=${VM_PMU_BIN:-vm-pmu}
cache=${VM_PMU_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/vm-pmu}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The test image is the host's kernel and root as well. A second archive adds KVM and another init.
"$vm_pmu" image --out "$work/cd"
mkdir -p "$work/root/host"
mv "$work/cd/vmlinux" "$work/root/host"
cp /bin/busybox "$work/root/host"
for module in irqbypass kvm kvm-intel; do
    find "$cache/linux-image-cloud-amd64+${VM_PMU_DEBIAN:-default}/" -name "$module.ko.xz" -exec xz -dc {} + \
        >"$work/root/host/$module.ko"
done
printf '%s\0' selftest --host kvm --kernel /host/vmlinux "$@" >"$work/root/host/arguments"
cat >"$work/root/host/init" <<'END'
#!/host/busybox sh
/host/busybox --install -s /host
export PATH=/host HOME=/tmp
mkdir -p /proc /sys /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
stty -opost
insmod /host/irqbypass.ko &&
    insmod /host/kvm.ko &&
    insmod /host/kvm-intel.ko &&
    xargs -0 /usr/bin/vm-pmu </host/arguments
echo "# status $?"
stty opost
poweroff -f
END
chmod +x "$work/root/host/init"

cd "$work"
(cd root && find host | /bin/busybox cpio -o -H newc) >cd/host.cpio
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 cd
echo 'default /bzImage initrd=/initramfs.cpio,/host.cpio rdinit=/host/init' \
    'console=ttyS0,115200 quiet mitigations=off cryptomgr.notests' >cd/isolinux.cfg
xorriso -report_about warning -as mkisofs -J -o cd.iso -b isolinux.bin -no-emul-boot \
    -boot-load-size 4 -boot-info-table cd

cat >bochsrc <<'END'
cpu: model=corei7_skylake_x, ips=400000000, ignore_bad_msrs=1
memory: guest=1024, host=1024
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/bochs/VGABIOS-lgpl-latest
ata0-master: type=cdrom, path=cd.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial
display_library: term
plugin_ctrl: speaker=0
sound: driver=dummy
log: bochs.log
END
: >serial
# Debian's Bochs starts in its debugger, and a power-off makes it fail.
TERM=vt100 timeout --kill-after=5 3600 bochs -q -f bochsrc <<<continue >bochs.out 2>&1 &
trap 'kill $! 2>/dev/null || true; rm -rf "$work"' EXIT
tail --pid=$! -n +1 -f serial
grep -qx '# status 0' serial || {
    tail -n 20 bochs.out bochs.log >&2
    exit 1
}
