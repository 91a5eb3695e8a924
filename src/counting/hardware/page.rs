// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The pages that the kernel shares for an event: its count, and its throttling.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;
use std::{io, ptr};

use perf_event_open_sys::bindings::{
    PERF_RECORD_THROTTLE, perf_event_header, perf_event_mmap_page,
};

const PAGE: usize = 4096;
/// The control page, and one page of records.
const LENGTH: usize = 2 * PAGE;
const CAP_USER_RDPMC: u64 = 1 << 2;

/// A read-only mapping, in which the kernel overwrites old records.
#[derive(Debug)]
pub(super) struct Page {
    control: *const perf_event_mmap_page,
    /// The end of the records that have been looked at.
    tail: u64,
}

// SAFETY: the mapping belongs to the process, and is only read.
unsafe impl Send for Page {}

/// Reads a field that the kernel may be changing.
macro_rules! field {
    ($page:expr, $($name:ident).+) => {
        // SAFETY: the control page is mapped for as long as the `Page` lives, and holds integers.
        unsafe { (&raw const (*$page.control).$($name).+).read_volatile() }
    };
}

impl Page {
    pub(super) fn map(file: &impl AsRawFd) -> io::Result<Self> {
        let (access, fd) = (libc::PROT_READ, file.as_raw_fd());
        // SAFETY: this makes a new mapping, at an address that the kernel chooses.
        let base = unsafe { libc::mmap(ptr::null_mut(), LENGTH, access, libc::MAP_SHARED, fd, 0) };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            control: base.cast(),
            tail: 0,
        })
    }

    /// The event's count, if it is on a counter that `rdpmc` may read. Only the thread that the
    /// event follows gets a true answer.
    pub(super) fn count(&self, mut rdpmc: impl FnMut(u32) -> u64) -> Option<u64> {
        loop {
            let version = field!(self, lock);
            fence(SeqCst);
            let counter = field!(self, index).checked_sub(1)?;
            let width = u32::from(field!(self, pmc_width));
            let allowed = field!(self, __bindgen_anon_1.capabilities) & CAP_USER_RDPMC != 0;
            if !allowed || !(1..=64).contains(&width) {
                return None;
            }
            let value = (rdpmc(counter) << (64 - width)).cast_signed() >> (64 - width);
            let count = field!(self, offset).wrapping_add(value);
            fence(SeqCst);
            if field!(self, lock) == version {
                return Some(count.cast_unsigned());
            }
        }
    }

    /// The times that the kernel has throttled the event since the last call.
    pub(super) fn take_throttles(&mut self) -> u64 {
        let head = field!(self, data_head);
        fence(Acquire);
        let mut position = std::mem::replace(&mut self.tail, head);
        let mut throttles = 0;
        // Once records have been overwritten there is no telling where one starts.
        while (1..=PAGE as u64).contains(&head.wrapping_sub(position)) {
            let offset = PAGE + ((position as usize % PAGE) & !7);
            let header = self.control.wrapping_byte_add(offset);
            // SAFETY: the eight aligned bytes lie in the page of records, and hold integers.
            let header = unsafe { header.cast::<perf_event_header>().read_volatile() };
            throttles += u64::from(header.type_ == PERF_RECORD_THROTTLE);
            position += u64::from(header.size.max(8));
        }
        throttles
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing refers to it any more.
        unsafe { libc::munmap(self.control.cast_mut().cast(), LENGTH) };
    }
}

/// Reads the host's counter. The kernel must have allowed it through a [`Page`].
pub(super) fn rdpmc(counter: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: the instruction only writes the two registers named.
    unsafe {
        std::arch::asm!(
            "rdpmc",
            in("ecx") counter,
            out("eax") low,
            out("edx") high,
            options(nostack, preserves_flags),
        );
    }
    u64::from(high) << 32 | u64::from(low)
}
