// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The reading end of an event's ring buffer (perf_event_open(2), "MMAP layout").

use std::io;
use std::os::fd::AsRawFd;

use perf_event_open_sys::bindings::PERF_RECORD_THROTTLE;

use super::cpu::rdpmc;
use super::mapping::Mapping;
use super::record::{Header, Record};

/// A mapped ring.
#[derive(Debug)]
pub(crate) struct RingBuffer {
    mapping: Mapping,
    /// The current record, in one piece.
    copy: Vec<u8>,
}

impl RingBuffer {
    /// Gives `event` a ring of at least `pages` pages. When it is full the kernel counts a loss.
    pub(crate) fn map(event: &impl AsRawFd, pages: usize) -> io::Result<Self> {
        Mapping::new(event, pages, true).map(Self::new)
    }

    /// Gives `event` a ring of one page. When it is full the kernel overwrites the oldest record.
    pub(crate) fn map_overwriting(event: &impl AsRawFd) -> io::Result<Self> {
        Mapping::new(event, 1, false).map(Self::new)
    }

    fn new(mapping: Mapping) -> Self {
        Self {
            mapping,
            copy: Vec::new(),
        }
    }

    fn fetch(&mut self, position: u64, len: usize) -> &[u8] {
        self.copy.resize(len, 0);
        self.mapping.copy(position, &mut self.copy);
        &self.copy
    }

    /// Hands `visit` each record that was complete when the call began, oldest first.
    ///
    /// Returns whether they were well formed. Whatever follows a malformed one is discarded. So is
    /// everything once a record was overwritten, as there is no telling where the next one starts.
    pub(crate) fn drain(&mut self, mut visit: impl FnMut(Record)) -> bool {
        let head = self.mapping.head();
        let mut tail = self.mapping.tail();
        while let Some(unread) = Some(head.wrapping_sub(tail) as usize)
            .filter(|unread| (Header::SIZE..=self.mapping.capacity).contains(unread))
        {
            let header = Header::parse(self.fetch(tail, Header::SIZE));
            let size = header.map_or(0, |header| header.size);
            let Some(record) = Record::parse(self.fetch(tail, unread.min(size.into()))) else {
                break;
            };
            visit(record);
            tail = tail.wrapping_add(size.into());
        }
        self.mapping.set_tail(head);
        tail == head
    }

    /// Drains the ring, and returns how often it says that the kernel has throttled the event.
    pub(crate) fn take_throttles(&mut self) -> u64 {
        let mut throttles = 0;
        self.drain(|record| throttles += u64::from(record.header.kind == PERF_RECORD_THROTTLE));
        throttles
    }

    /// The event's count without a system call, if the kernel allows that. Only the thread that
    /// the event follows gets a true answer.
    pub(crate) fn count(&self) -> Option<u64> {
        self.mapping.count(rdpmc)
    }
}

#[cfg(test)]
mod tests;
