// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The pages that the kernel shares for an event: one of control words, and then the records.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::{io, ptr};

use perf_event_open_sys::bindings::perf_event_mmap_page;
use vm_memory::{AtomicAccess, Bytes, VolatileSlice};

use crate::spec::x86::PAGE_SIZE;

const PAGE: usize = PAGE_SIZE as usize;
const CAP_USER_RDPMC: u64 = 1 << 2;

/// The offset of a control word.
macro_rules! field {
    ($name:ident) => {
        std::mem::offset_of!(perf_event_mmap_page, $name)
    };
}

/// The kernel may change any byte at any time, so no reference to one is ever made.
#[derive(Debug)]
pub(super) struct Mapping {
    base: *mut u8,
    /// The bytes that hold records. A power of two.
    pub(super) capacity: usize,
    /// Takes the place of the control page's tail, if that is read-only.
    own_tail: Option<u64>,
}

// SAFETY: the mapping belongs to the process, and is valid on each of its threads.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps at least `pages` pages of records.
    pub(super) fn new(event: &impl AsRawFd, pages: usize, writable: bool) -> io::Result<Self> {
        let capacity = pages.next_power_of_two() * PAGE;
        let (len, fd) = (PAGE + capacity, event.as_raw_fd());
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        // SAFETY: this makes a new mapping, at an address that the kernel chooses.
        let base = unsafe { libc::mmap(ptr::null_mut(), len, protection, libc::MAP_SHARED, fd, 0) };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            base: base.cast(),
            capacity,
            own_tail: (!writable).then_some(0),
        })
    }

    fn bytes(&self) -> VolatileSlice<'_> {
        // SAFETY: the bytes are mapped for as long as `self` lives, and only `set_tail` writes.
        unsafe { VolatileSlice::new(self.base, PAGE + self.capacity) }
    }

    /// Only a relaxed load is allowed on read-only memory. No offset of a field can fail.
    fn load<T: AtomicAccess + Default>(&self, offset: usize) -> T {
        self.bytes().load(offset, Relaxed).unwrap_or_default()
    }

    /// The number of bytes that the kernel has ever written.
    pub(super) fn head(&self) -> u64 {
        let head = self.load(field!(data_head));
        fence(Acquire);
        head
    }

    /// The number of bytes that have been read.
    pub(super) fn tail(&self) -> u64 {
        self.own_tail
            .unwrap_or_else(|| self.load(field!(data_tail)))
    }

    /// Frees the room before `tail`. In a read-only mapping the kernel does not wait for that.
    pub(super) fn set_tail(&mut self, tail: u64) {
        match &mut self.own_tail {
            Some(own) => *own = tail,
            None => _ = self.bytes().store(tail, field!(data_tail), Release),
        }
    }

    /// Fills `bytes`, which are at most `capacity`, from `position` in the ring.
    pub(super) fn copy(&self, position: u64, bytes: &mut [u8]) {
        let start = position as usize % self.capacity;
        let (first, wrapped) = bytes.split_at_mut(bytes.len().min(self.capacity - start));
        _ = self.bytes().read_slice(first, PAGE + start);
        _ = self.bytes().read_slice(wrapped, PAGE);
    }

    /// The event's count, if it is on a counter that `rdpmc` may read.
    pub(super) fn count(&self, mut rdpmc: impl FnMut(u32) -> u64) -> Option<u64> {
        loop {
            let version: u32 = self.load(field!(lock));
            fence(SeqCst);
            let counter = self.load::<u32>(field!(index)).checked_sub(1)?;
            let width: u16 = self.load(field!(pmc_width));
            let capabilities: u64 = self.load(field!(__bindgen_anon_1));
            if capabilities & CAP_USER_RDPMC == 0 || !(1..=64).contains(&width) {
                return None;
            }
            let value = (rdpmc(counter) << (64 - width)).cast_signed() >> (64 - width);
            let count = self.load::<i64>(field!(offset)).wrapping_add(value);
            fence(SeqCst);
            if self.load::<u32>(field!(lock)) == version {
                return Some(count.cast_unsigned());
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing refers to it any more.
        unsafe { libc::munmap(self.base.cast(), PAGE + self.capacity) };
    }
}

#[cfg(test)]
mod tests;
