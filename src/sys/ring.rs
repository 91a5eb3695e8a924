// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The reading end of an event's ring buffer (perf_event_open(2), "MMAP layout").

use std::io;
use std::os::fd::AsRawFd;

use perf_event_open_sys::bindings::{PERF_RECORD_SAMPLE, PERF_RECORD_THROTTLE};

use super::cpu::rdpmc;
use super::mapping::Mapping;
use super::record::{Header, Record};

/// What has happened to an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Log {
    /// The interrupts in which the kernel has found it overflowed.
    pub(crate) overflows: u64,
    /// The times that the kernel has stopped it until its next timer tick.
    pub(crate) throttles: u64,
}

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

    /// Drains the ring, and sums up its records. A throttle may be among any that were overwritten,
    /// so those count as one.
    pub(crate) fn take_log(&mut self) -> Log {
        let mut log = Log::default();
        let whole = self.drain(|record| {
            log.overflows += u64::from(record.header.kind == PERF_RECORD_SAMPLE);
            log.throttles += u64::from(record.header.kind == PERF_RECORD_THROTTLE);
        });
        log.throttles += u64::from(!whole);
        log
    }

    /// The event's count without a system call, if the kernel allows that. Only the thread that
    /// the event follows gets a true answer.
    pub(crate) fn count(&self) -> Option<u64> {
        self.mapping.count(rdpmc)
    }

    /// RDPMC's number for the counter that holds the event.
    #[cfg(test)]
    pub(crate) fn counter(&self) -> Option<u32> {
        let mut number = None;
        self.mapping
            .count(|counter| (*number.insert(counter)).into());
        number
    }
}

#[cfg(test)]
mod tests;
