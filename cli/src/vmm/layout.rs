// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest's physical addresses, I/O ports and interrupts.

use std::ops::Range;

pub const GDT: u64 = 0x500;
pub const BOOT_PARAMS: u64 = 0x7000;
pub const BOOT_STACK: u64 = 0x8ff0;
/// Three pages: a PML4, a PDPT and a page directory.
pub const PAGE_TABLES: u64 = 0x9000;
pub const KERNEL_ARGS: u64 = 0x2_0000;
/// The part of the first mebibyte that a PC does not offer as RAM.
pub const LEGACY_HOLE: Range<u64> = 0x9_fc00..0x10_0000;
/// The RSDP, then the other tables. Linux searches for the former here.
pub const ACPI: u64 = 0xe_0000;
/// Addresses kept for devices. RAM that does not fit below goes above.
pub const DEVICE_HOLE: Range<u64> = 3 << 30..4 << 30;
/// The registers of each virtio-fs device, and its interrupt.
pub const FILE_DEVICES: [(u32, u32); 2] = [(0xd100_0000, 5), (0xd100_1000, 6)];
pub const FILE_DEVICE_SIZE: u32 = 0x200;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel hosts.
pub const KVM_TSS: usize = 0xfffb_d000;

pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub const SERIAL_IRQ: u32 = 4;
/// The keyboard controller's command port, which `reboot=k` uses.
pub const RESET_PORT: u16 = 0x64;
/// ACPI's sleep control and status register.
pub const SLEEP_PORT: u16 = 0x600;
/// A string read of 1,024 bytes gives the vCPU's PMU totals so far, as JSON padded with spaces.
pub const STATS_PORT: u16 = 0x610;
/// Where a PC has its timer's third counter, and its real-time clock's data.
pub const PIT_COUNTER_PORT: u16 = 0x42;
pub const RTC_DATA_PORT: u16 = 0x71;
/// The sleep type that means "power off".
pub const SLEEP_TYPE_OFF: u8 = 5;

/// Where `size` bytes of RAM lie.
pub fn ram(size: u64) -> Vec<Range<u64>> {
    let low = size.min(DEVICE_HOLE.start);
    let ranges = [0..low, DEVICE_HOLE.end..DEVICE_HOLE.end + size - low];
    ranges.into_iter().filter(|r| !r.is_empty()).collect()
}

/// Where the translator's memory lies: above that RAM.
pub fn translator(ram_size: u64) -> u64 {
    (DEVICE_HOLE.end + ram_size).next_multiple_of(1 << 30)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::mailbox;

    #[test]
    fn ram_avoids_the_devices() {
        assert_eq!(ram(3 << 30).len(), 1);
        assert_eq!(ram(5 << 30), [0..3 << 30, 4 << 30..6 << 30]);
        assert!(DEVICE_HOLE.contains(&mailbox::BUFFER) && DEVICE_HOLE.contains(&mailbox::DOORBELL));
    }
}
