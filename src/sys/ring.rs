// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The reading end of an event's ring buffer (perf_event_open(2), "MMAP layout").

use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr};

use perf_event_open_sys::bindings::perf_event_mmap_page;

use super::record::{Header, Record};
use crate::spec::x86::PAGE_SIZE;

/// The page of control words that precedes the records.
const CONTROL: usize = PAGE_SIZE as usize;
const HEAD: usize = offset_of!(perf_event_mmap_page, data_head);
const TAIL: usize = offset_of!(perf_event_mmap_page, data_tail);

/// A mapped ring. The kernel never overwrites what has not been read: it counts a loss instead.
#[derive(Debug)]
pub(crate) struct RingBuffer {
    base: *mut u8,
    /// The bytes that hold records. A power of two.
    capacity: usize,
    /// The current record, in one piece.
    copy: Vec<u8>,
}

// SAFETY: the mapping belongs to the process, and only its one owner reads it.
unsafe impl Send for RingBuffer {}

impl RingBuffer {
    /// Gives `event` a ring of at least `pages` pages.
    pub(crate) fn map(event: &impl AsRawFd, pages: usize) -> io::Result<Self> {
        let capacity = pages.next_power_of_two() * CONTROL;
        let (len, fd) = (CONTROL + capacity, event.as_raw_fd());
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: this makes a new mapping, at an address that the kernel chooses.
        let base = unsafe { libc::mmap(ptr::null_mut(), len, protection, libc::MAP_SHARED, fd, 0) };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            base: base.cast(),
            capacity,
            copy: Vec::new(),
        })
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both offsets name aligned words of the control page, which lives as long as
        // `self`, and the kernel accesses each of them whole.
        unsafe { AtomicU64::from_ptr(self.base.add(offset).cast()) }
    }

    /// Copies `len` unread bytes from `position`.
    fn fetch(&mut self, position: u64, len: usize) {
        let start = position as usize % self.capacity;
        let first = len.min(self.capacity - start);
        self.copy.clear();
        for (start, len) in [(start, first), (0, (len - first).min(start))] {
            // SAFETY: both parts lie within `capacity`, and between the tail and the head, where
            // the kernel writes nothing.
            let part = unsafe { std::slice::from_raw_parts(self.base.add(CONTROL + start), len) };
            self.copy.extend_from_slice(part);
        }
    }

    /// Hands `visit` each record that was complete when the call began, oldest first.
    ///
    /// Returns whether they were well formed. Whatever follows a malformed one is discarded.
    pub(crate) fn drain(&mut self, mut visit: impl FnMut(Record)) -> bool {
        let head = self.control(HEAD).load(Ordering::Acquire);
        let mut tail = self.control(TAIL).load(Ordering::Relaxed);
        while let Some(unread) = Some(head.wrapping_sub(tail) as usize)
            .filter(|unread| (Header::SIZE..=self.capacity).contains(unread))
        {
            self.fetch(tail, Header::SIZE);
            let size = Header::parse(&self.copy).map_or(0, |header| header.size);
            self.fetch(tail, size.min(unread));
            let Some(record) = Record::parse(&self.copy) else {
                break;
            };
            visit(record);
            tail = tail.wrapping_add(size as u64);
        }
        self.control(TAIL).store(head, Ordering::Release);
        tail == head
    }
}

impl Drop for RingBuffer {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing refers to it any more.
        unsafe { libc::munmap(self.base.cast(), CONTROL + self.capacity) };
    }
}

#[cfg(test)]
mod tests;
