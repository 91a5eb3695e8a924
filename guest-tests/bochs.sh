#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
#
# Usage: guest-tests/bochs.sh [OPTIONS OF vm-pmu selftest]
#
# Runs the probe and selftest on kvm-intel, inside Bochs, which emulates VMX. It needs Debian's
# bochs, bochs-term, bochsbios, vgabios, isolinux, syslinux-common, genisoimage and xz-utils.

set -eu -o pipefail

vm_pmu=${VM_PMU_BIN:-vm-pmu}
cache=${VM_PMU_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/vm-pmu}
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

mkdir "$work/root"
"$vm_pmu" image --out "$work/cd"
cd "$work"
mv cd/vmlinux root/
busybox=$(PATH=$cache/busybox-static/bin:$cache/busybox-static/usr/bin:$PATH type -P busybox)
cp "$busybox" root/
for module in irqbypass kvm kvm-intel; do
    find "$cache/linux-image-cloud-amd64+backports" -name "$module.ko.xz" -exec xz -dc {} + \
        >"root/$module.ko"
done
printf '%s\n' "$@" --host=kvm --kernel=/vmlinux >root/options
cat >root/host <<'END'
#!/busybox sh
/busybox mkdir -p /proc /sys
/busybox mount -t proc proc /proc
/busybox mount -t devtmpfs dev /dev
for module in irqbypass kvm kvm-intel; do /busybox insmod /$module.ko; done
set --
while IFS= read -r option; do set -- "$@" "$option"; done </options
/usr/bin/vm-pmu probe --host=kvm && /usr/bin/vm-pmu selftest "$@"
echo "status $?"
/busybox stty sane
/busybox poweroff -f
END
chmod +x root/host
(cd root && find . | "$busybox" cpio -o -H newc) >cd/host.cpio

cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 cd/
cat >cd/isolinux.cfg <<'END'
default /bzImage initrd=/initramfs.cpio,/host.cpio rdinit=/host console=ttyS0,115200 quiet mitigations=off cryptomgr.notests
END
genisoimage -quiet -l -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table -o cd.iso cd

cat >bochsrc <<'END'
display_library: term
cpu: model=corei7_haswell_4770, ips=1000000000, reset_on_triple_fault=0
memory: guest=1024, host=1024
clock: sync=none
ata0-master: type=cdrom, path=cd.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial
speaker: enabled=0
sound: driver=dummy
log: log
panic: action=fatal
END
touch serial
# Debian's Bochs starts in its debugger, and ends with status 1 even after a power-off.
echo continue | TERM=dumb timeout "${SECONDS_LIMIT:-3600}" bochs -q -f bochsrc >screen 2>&1 &
tail -f --pid $! serial
grep -q '^status 0' serial || { tail screen log >&2 && exit 1; }
