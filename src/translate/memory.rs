// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The memory that holds the copies.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use kvm_bindings::kvm_userspace_memory_region;
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap,
    VolatileMemory, VolatileSlice,
};

use super::images::Witnesses;
use crate::spec::x86::LARGE_PAGE;
use crate::sys::{discard, keep_pages_small};

/// The address spaces that one vCPU keeps a copy of, and the bytes for each.
pub(super) const SPACES: usize = 16;
pub(super) const SPACE_SIZE: u64 = 32 << 20;

/// Memory in which [`Counters::Exact`](crate::Counters::Exact) keeps a counting copy of the guest's
/// programs. A long run is far quicker there than when it is followed.
///
/// Give its [`region`](Self::region) to KVM, and keep it for as long as the VM. Leave it out of the
/// guest's memory map, and of snapshots. Only what is in use takes memory of the host's.
#[derive(Clone, Debug)]
pub struct TranslatorMemory(Arc<Pool>);

#[derive(Debug)]
struct Pool {
    memory: GuestMemoryMmap,
    /// The addresses of the areas that no vCPU has.
    free: Mutex<Vec<u64>>,
    witnesses: Witnesses,
}

impl TranslatorMemory {
    /// The bytes of guest-physical addresses that each vCPU takes.
    pub const SIZE_PER_VCPU: u64 = SPACES as u64 * SPACE_SIZE;

    /// Memory for `vcpus`, at a guest-physical `address` that is a multiple of 2 MiB. It has to lie
    /// within the guest's address width, and nothing else may lie there.
    pub fn new(address: u64, vcpus: u16) -> io::Result<Self> {
        if !address.is_multiple_of(LARGE_PAGE) {
            let why = "the translator's memory is not at a multiple of 2 MiB";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        let size = usize::from(vcpus) * Self::SIZE_PER_VCPU as usize;
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(address), size)]);
        let areas = (0..vcpus).map(|vcpu| address + u64::from(vcpu) * Self::SIZE_PER_VCPU);
        let this = Self(Arc::new(Pool {
            memory: memory.map_err(io::Error::other)?,
            free: Mutex::new(areas.collect()),
            witnesses: Witnesses::default(),
        }));
        keep_pages_small(this.mapping());
        Ok(this)
    }

    /// The argument of `KVM_SET_USER_MEMORY_REGION` that puts it into `slot`.
    pub fn region(&self, slot: u32) -> kvm_userspace_memory_region {
        let mapping = self.mapping();
        kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: mapping.start_addr().0,
            memory_size: mapping.len(),
            userspace_addr: mapping.as_ptr() as u64,
        }
    }

    fn mapping(&self) -> &GuestRegionMmap {
        self.0.memory.iter().next().expect("it has one region")
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn guest_memory(&self) -> &GuestMemoryMmap {
        &self.0.memory
    }

    pub(super) fn witnesses(&self) -> &Witnesses {
        &self.0.witnesses
    }

    /// One vCPU's share, if any is left.
    pub(super) fn lease(&self) -> Option<Area> {
        let address = self
            .0
            .free
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop()?;
        let owner = self.clone();
        Some(Area { owner, address })
    }
}

/// One vCPU's share. The guest can write to all of it, so nothing in it is trusted.
pub(super) struct Area {
    owner: TranslatorMemory,
    address: u64,
}

impl Area {
    /// The part for the address space with this number.
    pub(super) fn part(&self, number: usize) -> Part<'_> {
        let address = self.address + number as u64 * SPACE_SIZE;
        Part {
            owner: &self.owner,
            address,
        }
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        (0..SPACES).for_each(|number| self.part(number).wipe());
        let free = &self.owner.0.free;
        free.lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(self.address);
    }
}

/// The memory of one address space's copy, by offsets from its start.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    owner: &'a TranslatorMemory,
    /// Its guest-physical address.
    pub(super) address: u64,
}

impl Part<'_> {
    fn start(&self) -> usize {
        (self.address - self.owner.mapping().start_addr().0) as usize
    }

    fn slice(&self, offset: u32, len: usize) -> VolatileSlice<'_> {
        assert!(offset as usize + len <= SPACE_SIZE as usize);
        let region: &vm_memory::MmapRegion = self.owner.mapping();
        (region.get_slice(self.start() + offset as usize, len)).expect("it lies in the region")
    }

    pub(super) fn write(self, offset: u32, bytes: &[u8]) {
        self.slice(offset, bytes.len()).copy_from(bytes);
    }

    pub(super) fn read<const N: usize>(self, offset: u32) -> [u64; N] {
        let mut words = [0; N];
        self.slice(offset, 8 * N).copy_to(&mut words);
        words
    }

    /// Fills it with zeros, and gives its pages back to the host.
    pub(super) fn wipe(self) {
        discard(self.owner.mapping(), self.start(), SPACE_SIZE as usize);
    }
}
