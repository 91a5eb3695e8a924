// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A `perf_event` of this process, and the pages that it shares with the kernel.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::{ptr, slice};

use anyhow::{Context, Result};
use perf_event_open_sys::bindings::{
    self, PERF_TYPE_HARDWARE, PERF_TYPE_RAW, perf_event_attr, perf_event_mmap_page,
};
use perf_event_open_sys::perf_event_open;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::sample::{self, Sample};
use crate::selftest::skip::claimed;

const PAGE_SIZE: usize = 4096;
const MAPPED: usize = (1 + 16) * PAGE_SIZE;

/// What to open.
pub type Attr = perf_event_attr;

/// An event of the PMU `kind`, in all rings.
pub fn attr(kind: u32, config: u64) -> Attr {
    Attr {
        type_: kind,
        size: size_of::<Attr>() as u32,
        config,
        ..Attr::default()
    }
}

fn in_ring_3(mut attr: Attr) -> Attr {
    attr.set_exclude_kernel(1);
    attr
}

/// One of `PERF_COUNT_HW_*`, in ring 3.
pub fn generic(event: u32) -> Attr {
    in_ring_3(attr(PERF_TYPE_HARDWARE, event.into()))
}

/// Core cycles in ring 3.
pub fn cycles() -> Attr {
    generic(bindings::PERF_COUNT_HW_CPU_CYCLES)
}

/// An event by its encoding, in ring 3.
pub fn raw(config: u64) -> Attr {
    in_ring_3(attr(PERF_TYPE_RAW, config))
}

/// An open event. It counts only while a program runs, or between calls of [`Self::set_enabled`].
pub struct Event {
    file: File,
    attr: Attr,
    pages: *mut perf_event_mmap_page,
}

impl Event {
    /// Opens an event. If the kernel says that the PMU lacks it, the error skips the case.
    pub fn open(mut attr: Attr, leader: Option<&Self>) -> Result<Self> {
        attr.set_disabled(leader.is_none().into());
        let group = leader.map_or(-1, |leader| leader.file.as_raw_fd());
        // Before Linux 6.2, IBS cannot follow a task. This process stays on its CPU.
        let (task, cpu) = match attr.type_ {
            ..=PERF_TYPE_RAW => (0, -1),
            _ => (-1, rustix::thread::sched_getcpu() as i32),
        };
        // SAFETY: `attr` is live and writable, and states its own size.
        let fd = unsafe { perf_event_open(&mut attr, task, cpu, group, 0) };
        if fd < 0 {
            let error = io::Error::last_os_error();
            let absent = matches!(
                error.raw_os_error(),
                Some(libc::ENOENT | libc::ENXIO | libc::EOPNOTSUPP)
            );
            claimed(!absent, "the event")?;
            return Err(error).with_context(|| format!("cannot open event {:#x}", attr.config));
        }
        // SAFETY: The descriptor is new, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        let len = Self::mapped(&attr);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel picks the address, so the mapping replaces nothing.
        let pages = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0) };
        let pages = pages.context("cannot map the event")?.cast();
        Ok(Self { file, attr, pages })
    }

    /// Opens events that count together.
    pub fn group(attrs: &[Attr]) -> Result<Vec<Self>> {
        let mut events = Vec::new();
        for &attr in attrs {
            events.push(Self::open(attr, events.first())?);
        }
        Ok(events)
    }

    fn mapped(attr: &Attr) -> usize {
        match attr.sample_type {
            0 => PAGE_SIZE,
            _ => MAPPED,
        }
    }

    pub fn set_enabled(&self, enabled: bool) -> Result<()> {
        let request = if enabled {
            bindings::ENABLE
        } else {
            bindings::DISABLE
        };
        let flags = bindings::PERF_IOC_FLAG_GROUP;
        // SAFETY: Both requests take an integer of flags.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), request as _, flags) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()).context("cannot switch the event"),
        }
    }

    /// The count, from the kernel.
    pub fn read(&self) -> Result<u64> {
        let mut count = [0; 8];
        (&self.file).read_exact(&mut count)?;
        Ok(u64::from_ne_bytes(count))
    }

    /// The counter that the event runs on, as RDPMC numbers it.
    pub fn counter(&self) -> Result<u32> {
        self.set_enabled(true)?;
        // SAFETY: The first page is mapped, and has this layout.
        let index = unsafe { (&raw const (*self.pages).index).read_volatile() };
        self.set_enabled(false)?;
        index.checked_sub(1).context("the event got no counter")
    }

    /// The count of a running event, from RDPMC, as perf_event_open(2) describes.
    pub fn read_directly(&self) -> Result<u64> {
        macro_rules! field {
            ($name:ident) => {
                // SAFETY: The first page is mapped, and has this layout.
                unsafe { (&raw const (*self.pages).$name).read_volatile() }
            };
        }
        loop {
            let lock = field!(lock);
            let counter = field!(index).checked_sub(1);
            let unused = 64 - u32::from(field!(pmc_width));
            let value = rdpmc(counter.context("the kernel does not allow RDPMC")?);
            let count = field!(offset).wrapping_add((value as i64) << unused >> unused);
            if field!(lock) == lock {
                return Ok(count as u64);
            }
        }
    }

    /// The samples of an event that has stopped.
    pub fn samples(&self) -> Result<Vec<Sample>> {
        // SAFETY: The kernel writes no more. Nothing was consumed, so the records start at the
        // second page and do not wrap; `len` is bounded by the mapping.
        let words = unsafe {
            let head = (&raw const (*self.pages).data_head).read_volatile();
            let len = (head as usize).min(Self::mapped(&self.attr) - PAGE_SIZE);
            slice::from_raw_parts(self.pages.byte_add(PAGE_SIZE).cast(), len / 8)
        };
        sample::parse(&self.attr, words).context("the kernel's records are malformed")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: The mapping is this value's, and no reference into it outlives a call.
        let _ = unsafe { munmap(self.pages.cast(), Self::mapped(&self.attr)) };
    }
}

/// Reads a counter. An invalid number raises SIGSEGV.
pub fn rdpmc(counter: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: The instruction changes only its outputs, or else faults.
    unsafe { std::arch::asm!("rdpmc", in("ecx") counter, out("eax") low, out("edx") high) };
    u64::from(high) << 32 | u64::from(low)
}
