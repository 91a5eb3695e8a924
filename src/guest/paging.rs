// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A page walker for 4-level and 5-level paging (Intel SDM, volume 3A, chapter 5).
//!
//! It checks presence, the user, writable and no-execute bits, and canonical form. It sets no
//! accessed or dirty bit, and knows neither protection keys nor SMAP.

use std::sync::atomic::Ordering;

use vm_memory::{Bytes, GuestAddress, GuestMemory};

use crate::sample::Ring;
use crate::spec::x86::{
    CR0_WP, CR4_LA57, EFER_LMA, PAGE_SIZE, PTE_ACCESSED, PTE_ADDRESS, PTE_DIRTY, PTE_LARGE,
    PTE_NO_EXECUTE, PTE_PRESENT, PTE_USER, PTE_WRITABLE,
};

/// Why an access was not made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The vCPU is not in long mode.
    NoLongMode,
    NonCanonical,
    NotPresent,
    Protection,
    /// The page, or a page table, is in MMIO or in a hole.
    NotRam,
}

/// The guest's RAM, by physical address.
pub(crate) trait Physical {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault>;

    /// Reads an aligned quadword in one access, as a processor reads a page-table entry.
    fn load(&self, address: u64) -> Result<u64, Fault> {
        let mut word = [0; 8];
        self.read(address, &mut word)?;
        Ok(u64::from_le_bytes(word))
    }

    /// Writes `bytes`, and marks them dirty.
    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault>;
}

impl<M: GuestMemory> Physical for M {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        self.read_slice(bytes, GuestAddress(address))
            .map_err(|_| Fault::NotRam)
    }

    fn load(&self, address: u64) -> Result<u64, Fault> {
        Bytes::load(self, GuestAddress(address), Ordering::Relaxed).map_err(|_| Fault::NotRam)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.write_slice(bytes, GuestAddress(address))
            .map_err(|_| Fault::NotRam)
    }
}

/// The registers that select the page tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Paging {
    pub(crate) cr0: u64,
    pub(crate) cr3: u64,
    pub(crate) cr4: u64,
    pub(crate) efer: u64,
}

impl Paging {
    /// The address bits below those that index the top-level table.
    pub(crate) fn top_shift(&self) -> u32 {
        if self.cr4 & CR4_LA57 == 0 { 39 } else { 48 }
    }

    pub(crate) fn is_canonical(&self, address: u64) -> bool {
        matches!(address.cast_signed() >> (self.top_shift() + 8), 0 | -1)
    }
}

/// What an access does with a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    Execute,
}

/// The guest's memory, by linear address.
#[derive(Clone, Copy)]
pub(crate) struct Linear<'a> {
    physical: &'a dyn Physical,
    paging: Paging,
}

impl<'a> Linear<'a> {
    pub(crate) fn new(physical: &'a dyn Physical, paging: Paging) -> Self {
        Self { physical, paging }
    }

    pub(crate) fn physical(&self) -> &'a dyn Physical {
        self.physical
    }

    /// The physical address that `ring` reaches at `address`.
    pub(crate) fn translate(&self, address: u64, access: Access, ring: Ring) -> Result<u64, Fault> {
        Ok(self.walk(address, access, ring, 0)?.0)
    }

    /// The same in a page of the kernel's own, if a processor would set no accessed or dirty bit. It
    /// also says whether that is a large page.
    pub(crate) fn translate_marked(
        &self,
        address: u64,
        access: Access,
    ) -> Result<(u64, bool), Fault> {
        let (physical, entry, is_large) = self.walk(address, access, Ring::Kernel, PTE_ACCESSED)?;
        match entry & PTE_USER != 0 || access == Access::Write && entry & PTE_DIRTY == 0 {
            true => Err(Fault::Protection),
            false => Ok((physical, is_large)),
        }
    }

    /// The physical address, the last entry, and whether that maps a large page, if each entry also has the `required` bits.
    fn walk(
        &self,
        address: u64,
        access: Access,
        ring: Ring,
        mut required: u64,
    ) -> Result<(u64, u64, bool), Fault> {
        if self.paging.efer & EFER_LMA == 0 {
            return Err(Fault::NoLongMode);
        }
        let mut shift = self.paging.top_shift();
        if !self.paging.is_canonical(address) {
            return Err(Fault::NonCanonical);
        }
        let user = ring == Ring::User;
        required |= if user { PTE_USER } else { 0 };
        if access == Access::Write && (user || self.paging.cr0 & CR0_WP != 0) {
            required |= PTE_WRITABLE;
        }
        let forbidden = if access == Access::Execute {
            PTE_NO_EXECUTE
        } else {
            0
        };

        let mut table = self.paging.cr3 & PTE_ADDRESS;
        loop {
            let entry = self.physical.load(table + (address >> shift & 0x1ff) * 8)?;
            if entry & PTE_PRESENT == 0 {
                return Err(Fault::NotPresent);
            }
            if entry & (required | forbidden) != required {
                return Err(Fault::Protection);
            }
            table = entry & PTE_ADDRESS;
            if shift == 12 || entry & PTE_LARGE != 0 {
                if shift > 30 {
                    return Err(Fault::Protection);
                }
                let offset = (1 << shift) - 1;
                return Ok((table & !offset | address & offset, entry, shift > 12));
            }
            shift -= 9;
        }
    }

    /// Fills `bytes` from `address`.
    pub(crate) fn read(&self, address: u64, bytes: &mut [u8], ring: Ring) -> Result<(), Fault> {
        for (address, part) in pages(address, bytes.len()) {
            let physical = self.translate(address, Access::Read, ring)?;
            self.physical.read(physical, &mut bytes[part])?;
        }
        Ok(())
    }

    /// Reads `N` quadwords with the kernel's rights.
    pub(crate) fn read_words<const N: usize>(&self, address: u64) -> Result<[u64; N], Fault> {
        let mut words = [[0; 8]; N];
        self.read(address, words.as_flattened_mut(), Ring::Kernel)?;
        Ok(words.map(u64::from_le_bytes))
    }

    /// Reads as much code as `ring` can execute at `address`, and returns its length.
    pub(crate) fn fetch(&self, address: u64, bytes: &mut [u8], ring: Ring) -> usize {
        pages(address, bytes.len())
            .map_while(|(address, part)| {
                let physical = self.translate(address, Access::Execute, ring).ok()?;
                self.physical
                    .read(physical, &mut bytes[part.clone()])
                    .ok()?;
                Some(part.len())
            })
            .sum()
    }

    /// Writes `bytes` with the kernel's rights. A page that refuses leaves all of them unwritten,
    /// unless another vCPU changes the page tables meanwhile.
    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        for (address, _) in pages(address, bytes.len()) {
            let physical = self.translate(address, Access::Write, Ring::Kernel)?;
            self.physical.read(physical, &mut [0])?;
        }
        for (address, part) in pages(address, bytes.len()) {
            let physical = self.translate(address, Access::Write, Ring::Kernel)?;
            self.physical.write(physical, &bytes[part])?;
        }
        Ok(())
    }
}

/// Splits `len` bytes at `address` into parts that each lie in one page.
fn pages(address: u64, len: usize) -> impl Iterator<Item = (u64, std::ops::Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (start, at) = (done, address.wrapping_add(done as u64));
        done = len.min(done + (PAGE_SIZE - at % PAGE_SIZE) as usize);
        (start < len).then_some((at, start..done))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guest::Vcpu;
    use crate::testing::vcpu::FakeVcpu;

    const HIGH: u64 = 0xffff_fe00_0000_0000;

    #[test]
    fn permissions_follow_the_page_tables() {
        let mut vcpu = FakeVcpu::new();
        let frame = vcpu.map(0x1000, PTE_USER | PTE_NO_EXECUTE);
        vcpu.map(HIGH, PTE_WRITABLE);
        let walk = |address, access, ring| vcpu.linear().translate(address, access, ring);
        assert_eq!(walk(0x1234, Access::Read, Ring::User), Ok(frame + 0x234));
        assert_eq!(
            walk(0x1234, Access::Write, Ring::Kernel),
            Err(Fault::Protection)
        );
        assert_eq!(
            walk(0x1234, Access::Execute, Ring::User),
            Err(Fault::Protection)
        );
        assert_eq!(walk(HIGH, Access::Read, Ring::User), Err(Fault::Protection));
        assert_eq!(
            walk(0x2000, Access::Read, Ring::Kernel),
            Err(Fault::NotPresent)
        );
        assert_eq!(
            walk(1 << 47, Access::Read, Ring::Kernel),
            Err(Fault::NonCanonical)
        );
    }

    #[test]
    fn five_levels_and_large_pages() {
        let mut vcpu = FakeVcpu::new();
        let link = PTE_PRESENT | PTE_WRITABLE;
        let (pml5, pml4, pdpt, pd) = (0x10_0000, 0x10_1000, 0x10_2000, 0x10_3000);
        for (slot, entry) in [
            (pml5 + 8, pml4 | link),
            (pml5 + 16, link | PTE_LARGE),
            (pml4, pdpt | link),
            (pdpt, pd | link),
            (pdpt + 8, 3 << 30 | link | PTE_LARGE),
            // Bit 12 of a large page selects its memory type.
            (pd + 8, 5 << 21 | 1 << 12 | link | PTE_LARGE),
        ] {
            vcpu.physical().write(slot, &entry.to_le_bytes()).unwrap();
        }
        vcpu.cpu.paging.cr3 = pml5;
        vcpu.cpu.paging.cr4 |= CR4_LA57;
        let walk = |address| vcpu.linear().translate(address, Access::Read, Ring::Kernel);
        assert_eq!(walk(1 << 48 | 1 << 30 | 0x12_3456), Ok(3 << 30 | 0x12_3456));
        assert_eq!(walk(1 << 48 | 1 << 21 | 0x456), Ok(5 << 21 | 0x456));
        assert_eq!(walk(2 << 48), Err(Fault::Protection));
        assert_eq!(walk(1 << 56), Err(Fault::NonCanonical));
    }

    #[test]
    fn a_write_across_pages_is_whole_or_not_made() {
        let mut vcpu = FakeVcpu::new();
        vcpu.map(HIGH + 0x1000, PTE_WRITABLE);
        vcpu.map(HIGH, PTE_WRITABLE);
        vcpu.map_to(HIGH + 0x2000, 0xfee0_0000, PTE_WRITABLE);
        let linear = vcpu.linear();
        linear.write(HIGH + 0xffc, &[7; 8]).unwrap();
        assert_eq!(linear.read_words(HIGH + 0xffc), Ok([0x0707_0707_0707_0707]));
        assert_eq!(linear.write(HIGH + 0x1ff8, &[7; 16]), Err(Fault::NotRam));
        assert_eq!(linear.read_words(HIGH + 0x1ff8), Ok([0]));
        assert_eq!(linear.fetch(HIGH + 0x1ffd, &mut [0; 15], Ring::Kernel), 3);
    }
}
