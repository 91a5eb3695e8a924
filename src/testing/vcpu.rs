// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A vCPU and its memory, for tests that need no VM.

use std::collections::HashMap;

use vm_memory::{GuestAddress, GuestMemoryMmap};

use crate::guest::{Access, Breakpoints, Cpu, Paging, Physical, Vcpu};
use crate::sample::Ring;
use crate::spec::x86::{
    CR0_WP, EFER_LMA, PAGE_SIZE, PTE_ACCESSED, PTE_ADDRESS, PTE_PRESENT, PTE_USER, PTE_WRITABLE,
};

/// A 64-bit vCPU in ring 0, with 16 MiB of RAM and nothing mapped.
pub(crate) struct FakeVcpu {
    pub(crate) cpu: Cpu,
    pub(crate) memory: GuestMemoryMmap,
    pub(crate) msrs: HashMap<u32, u64>,
    pub(crate) xmm: [u128; 16],
    pub(crate) tsc: u64,
    pub(crate) breakpoints: Breakpoints,
    last_frame: u64,
}

impl FakeVcpu {
    pub(crate) fn new() -> Self {
        let paging = Paging {
            cr0: CR0_WP,
            cr3: PAGE_SIZE,
            cr4: 0,
            efer: EFER_LMA,
        };
        Self {
            cpu: Cpu {
                bitness: 64,
                paging,
                ..Cpu::default()
            },
            memory: GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 16 << 20)]).unwrap(),
            msrs: HashMap::new(),
            xmm: [0; 16],
            tsc: 0,
            breakpoints: Breakpoints::default(),
            last_frame: paging.cr3,
        }
    }

    fn allocate(&mut self) -> u64 {
        self.last_frame += PAGE_SIZE;
        self.last_frame
    }

    /// Maps a new frame at `page` with the given `PTE_*` flags, and returns its physical address.
    pub(crate) fn map(&mut self, page: u64, flags: u64) -> u64 {
        let frame = self.allocate();
        self.map_to(page, frame, flags);
        frame
    }

    pub(crate) fn map_to(&mut self, page: u64, frame: u64, flags: u64) {
        self.set_entry(page, 12, frame | flags);
    }

    /// The same for a page of 2 MiB.
    #[cfg(all(test, feature = "tracer"))]
    pub(crate) fn map_large(&mut self, page: u64, frame: u64, flags: u64) {
        self.set_entry(page, 21, frame | flags | crate::spec::x86::PTE_LARGE);
    }

    /// Makes `leaf` the entry for a page of `page_bits` address bits.
    fn set_entry(&mut self, page: u64, page_bits: u32, leaf: u64) {
        let mut table = self.cpu.paging.cr3;
        for shift in (page_bits..=39).rev().step_by(9) {
            let slot = table + (page >> shift & 0x1ff) * 8;
            let mut bytes = [0; 8];
            self.physical().read(slot, &mut bytes).unwrap();
            let entry = match u64::from_le_bytes(bytes) {
                _ if shift == page_bits => leaf | PTE_PRESENT,
                0 => self.allocate() | PTE_PRESENT | PTE_WRITABLE | PTE_USER | PTE_ACCESSED,
                entry => entry,
            };
            self.physical().write(slot, &entry.to_le_bytes()).unwrap();
            table = entry & PTE_ADDRESS;
        }
    }

    /// Puts `bytes` at a mapped address, whatever its permissions.
    pub(crate) fn poke(&self, address: u64, bytes: &[u8]) {
        for (address, byte) in (address..).zip(bytes) {
            let physical = self.linear().translate(address, Access::Read, Ring::Kernel);
            self.physical().write(physical.unwrap(), &[*byte]).unwrap();
        }
    }
}

impl Vcpu for FakeVcpu {
    fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    fn physical(&self) -> &dyn Physical {
        &self.memory
    }

    fn msr(&self, index: u32) -> Option<u64> {
        self.msrs.get(&index).copied()
    }

    fn xmm(&self) -> Option<[u128; 16]> {
        Some(self.xmm)
    }

    fn tsc(&self) -> Option<u64> {
        Some(self.tsc)
    }

    fn breakpoints(&self) -> Breakpoints {
        self.breakpoints
    }

    fn is_traceable(&self) -> bool {
        true
    }
}
