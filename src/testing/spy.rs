// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Judges accesses to guest memory, with a second page walker.

use std::cell::Cell;

use super::vcpu::FakeVcpu;
use crate::guest::{Access, Cpu, Fault, Physical, Vcpu};
use crate::sample::Ring;
use crate::spec::x86::PAGE_SIZE;

/// Translates as volume 3A says it, with none of the walker's code or constants: first the walk
/// (5.5.4), then the rights that all its entries grant (5.6).
pub(super) fn reference(vcpu: &FakeVcpu, address: u64, access: Access, ring: Ring) -> Option<u64> {
    let bit = |value: u64, number: u32| value >> number & 1 == 1;
    let frame = |value: u64, low: u32| (value % (1 << 52)) >> low << low;
    let paging = vcpu.cpu.paging;
    let mut low = if bit(paging.cr4, 12) { 57 } else { 48 };
    if !bit(paging.efer, 10) || (low..64).any(|n| bit(address, n) != bit(address, low - 1)) {
        return None;
    }
    let (mut entries, mut last) = (Vec::new(), paging.cr3);
    while low > 12 && (entries.is_empty() || !bit(last, 7)) {
        low -= 9;
        let (slot, mut bytes) = (frame(last, 12) + (address >> low) % 512 * 8, [0; 8]);
        vcpu.physical().read(slot, &mut bytes).ok()?;
        last = u64::from_le_bytes(bytes);
        entries.push(last);
    }
    let all = |number, set| entries.iter().all(|&entry| bit(entry, number) == set);
    let permitted = match access {
        Access::Read => true,
        Access::Write => all(1, true) || ring == Ring::Kernel && !bit(paging.cr0, 16),
        Access::Execute => all(63, false),
    };
    (all(0, true) && low <= 30 && permitted && (ring == Ring::Kernel || all(2, true)))
        .then(|| frame(last, low) + address % (1 << low))
}

/// A vCPU that counts accesses to its memory, and panics at a write that it has not allowed.
pub(crate) struct Spy<'a> {
    vcpu: &'a FakeVcpu,
    /// Linear addresses and lengths.
    allowed: Vec<(u64, u64)>,
    pub(crate) reads: Cell<usize>,
    pub(crate) writes: Cell<usize>,
}

impl<'a> Spy<'a> {
    pub(crate) fn new(vcpu: &'a FakeVcpu, allowed: Vec<(u64, u64)>) -> Self {
        Self {
            vcpu,
            allowed,
            reads: Cell::new(0),
            writes: Cell::new(0),
        }
    }
}

impl Physical for Spy<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        self.reads.update(|reads| reads + 1);
        self.vcpu.physical().read(address, bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let covers = |&(start, len): &(u64, u64)| {
            let first = address.wrapping_sub(start) % PAGE_SIZE;
            let offsets = (first..len).step_by(PAGE_SIZE as usize);
            offsets
                .take_while(|offset| offset + bytes.len() as u64 <= len)
                .any(|offset| {
                    let linear = start.wrapping_add(offset);
                    reference(self.vcpu, linear, Access::Write, Ring::Kernel) == Some(address)
                })
        };
        let in_one_page = address % PAGE_SIZE + bytes.len() as u64 <= PAGE_SIZE;
        assert!(
            in_one_page && self.allowed.iter().any(covers),
            "a stray write at {address:#x}"
        );
        self.writes.update(|writes| writes + 1);
        self.vcpu.physical().write(address, bytes)
    }
}

impl Vcpu for Spy<'_> {
    fn cpu(&self) -> &Cpu {
        self.vcpu.cpu()
    }

    fn physical(&self) -> &dyn Physical {
        self
    }

    fn msr(&self, index: u32) -> Option<u64> {
        self.vcpu.msr(index)
    }

    fn xmm(&self) -> Option<[u128; 16]> {
        self.vcpu.xmm()
    }

    fn tsc(&self) -> Option<u64> {
        self.vcpu.tsc()
    }

    fn is_traceable(&self) -> bool {
        self.vcpu.is_traceable()
    }
}
