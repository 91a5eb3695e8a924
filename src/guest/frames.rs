// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Quick access to a few pages of the guest's RAM, for code that touches each many times.

use vm_memory::bitmap::BS;
use vm_memory::{GuestAddress, GuestMemory, Permissions, VolatileMemory, VolatileSlice};

use crate::spec::x86::PAGE_SIZE;

/// A page frame that has been looked up once.
///
/// A load or a store is one access of its size, which is 1, 2, 4 or 8, and fails unless it lies
/// within the frame. A store marks its bytes dirty.
pub(crate) struct PageFrame<'a, M: GuestMemory>(VolatileSlice<'a, BS<'a, M::Bitmap>>);

impl<'a, M: GuestMemory> PageFrame<'a, M> {
    /// `None` unless the whole frame at `address` is RAM.
    pub(crate) fn open(memory: &'a M, address: u64, writable: bool) -> Option<Self> {
        let access = match writable {
            true => Permissions::ReadWrite,
            false => Permissions::Read,
        };
        let (address, len) = (GuestAddress(address), PAGE_SIZE as usize);
        let slice = memory.get_slices(address, len, access).ok()?.next()?.ok()?;
        (slice.len() == len).then_some(Self(slice))
    }

    #[inline(always)]
    pub(crate) fn load(&self, offset: usize, size: u8) -> Option<u64> {
        Some(match size {
            8.. => self.0.get_ref::<u64>(offset).ok()?.load(),
            4.. => self.0.get_ref::<u32>(offset).ok()?.load().into(),
            2.. => self.0.get_ref::<u16>(offset).ok()?.load().into(),
            _ => self.0.get_ref::<u8>(offset).ok()?.load().into(),
        })
    }

    #[inline(always)]
    pub(crate) fn store(&self, offset: usize, size: u8, value: u64) -> Option<()> {
        match size {
            8.. => self.0.get_ref(offset).ok()?.store(value),
            4.. => self.0.get_ref(offset).ok()?.store(value as u32),
            2.. => self.0.get_ref(offset).ok()?.store(value as u16),
            _ => self.0.get_ref(offset).ok()?.store(value as u8),
        }
        Some(())
    }
}
