// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which bytes of a line a forecast rests on.

use std::ops::Range;

/// A forecast's accesses to one line. Masks have a bit for each byte, and steps count from 1.
#[derive(Clone, Copy, Default)]
pub(super) struct Uses {
    read: u64,
    written: u64,
    first_read: u32,
    last_read: u32,
    last_write: u32,
}

impl Uses {
    #[inline]
    pub(super) fn read(&mut self, bytes: u64, step: u32) {
        if self.read == 0 {
            self.first_read = step;
        }
        self.read |= bytes;
        self.last_read = step;
    }

    #[inline]
    pub(super) fn write(&mut self, bytes: u64, step: u32) {
        self.written |= bytes;
        self.last_write = step;
    }

    /// The bytes that may be read between two positions, and have their last values at the second.
    pub(super) fn relied_on(&self, steps: &Range<u32>) -> u64 {
        if self.last_read <= steps.start || self.first_read > steps.end {
            0
        } else if self.last_write > steps.end {
            self.read & !self.written
        } else {
            self.read
        }
    }
}
