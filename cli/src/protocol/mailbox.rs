// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How messages leave our guests, at the cost of one exit each.
//!
//! The agent puts the payload in a buffer in guest memory, then writes the header to a doorbell.
//! The VMM takes the payload before that write returns.

use std::fs::File;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Mutex;
use std::sync::atomic::{Ordering, fence};

use anyhow::{Context, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::message::{Header, Kind, MAX_PAYLOAD, Sink};
use super::order::{Order, Report};

/// The buffer's physical address. It is memory, but absent from the guest's memory map.
pub const BUFFER: u64 = 0xd000_0000;
/// The doorbell's physical address.
pub const DOORBELL: u64 = BUFFER + MAX_PAYLOAD as u64;

/// The guest's end of the mailbox, for any of its threads.
#[derive(Clone, Copy)]
pub struct Mailbox(&'static Mutex<Mapping>);

struct Mapping(NonNull<u8>);

// SAFETY: The mapping belongs to this value alone, and is valid on every thread.
unsafe impl Send for Mapping {}

impl Mailbox {
    /// Maps the buffer and the doorbell for the rest of the process's life.
    pub fn open() -> Result<Self> {
        let memory = File::options().read(true).write(true).open("/dev/mem");
        let memory = memory.context("cannot open /dev/mem; the kernel needs CONFIG_DEVMEM")?;
        let len = MAX_PAYLOAD + Header::SIZE;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel picks the address, so the mapping replaces nothing.
        let base = unsafe {
            mmap(
                ptr::null_mut(),
                len,
                access,
                MapFlags::SHARED,
                memory,
                BUFFER,
            )
        };
        let base = base.ok().and_then(|base| NonNull::new(base.cast()));
        let mapping = base.map(Mapping).context("cannot map the VMM's mailbox")?;
        Ok(Self(Box::leak(Box::new(mapping.into()))))
    }

    /// Tells the caller's process something, and returns its answer.
    pub fn report(self, report: &Report) -> Result<Option<Order>> {
        let mut mapping = self.0.lock().expect("nothing panics under this lock");
        mapping.send(Kind::Report, &postcard::to_stdvec(report)?);
        // SAFETY: The VMM has written the reply, and writes again only under this lock.
        let buffer = unsafe { slice::from_raw_parts(mapping.0.as_ptr(), MAX_PAYLOAD) };
        Ok(postcard::from_bytes(buffer)?)
    }
}

impl Mapping {
    fn send(&mut self, kind: Kind, payload: &[u8]) {
        let len = payload.len();
        let header = Header { kind, len }.encode();
        // SAFETY: `encode` checked that the payload fits the buffer, which no reference points
        // into. The doorbell is the aligned last word of the mapping.
        unsafe {
            ptr::copy_nonoverlapping(payload.as_ptr(), self.0.as_ptr(), len);
            fence(Ordering::SeqCst);
            self.0.add(MAX_PAYLOAD).cast::<u32>().write_volatile(header);
            fence(Ordering::SeqCst);
        }
    }
}

impl Sink for Mailbox {
    fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        let mut mapping = self.0.lock().expect("nothing panics under this lock");
        mapping.send(kind, payload);
        Ok(())
    }
}
