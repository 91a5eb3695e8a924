// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The framing of perf's records, in a ring buffer or a file (perf_event_open(2), "MMAP layout").

#![forbid(unsafe_code)]

use perf_event_open_sys::bindings::{
    PERF_RECORD_LOST, PERF_RECORD_LOST_SAMPLES, perf_event_header,
};
use zerocopy::FromBytes;

/// Bytes that are read from the front. `None` means that they ran out.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a>(pub(crate) &'a [u8]);

impl<'a> Cursor<'a> {
    pub(crate) fn bytes(&mut self, len: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(len).ok()?)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N as u64)?.try_into().ok()
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub(crate) fn words(&mut self, count: u64) -> Option<&'a [[u8; 8]]> {
        Some(self.bytes(count.checked_mul(8)?)?.as_chunks().0)
    }

    /// The next word if it is `present`, or else zero.
    pub(crate) fn u64_if(&mut self, present: bool) -> Option<u64> {
        if present { self.u64() } else { Some(0) }
    }
}

/// The start of every record.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: u32,
    pub(crate) misc: u16,
    /// Of the whole record.
    pub(crate) size: u16,
}

const _: () = assert!(Header::SIZE == size_of::<perf_event_header>());

impl Header {
    pub(crate) const SIZE: usize = size_of::<Self>();

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        Some(Self::read_from_prefix(bytes).ok()?.0)
    }
}

/// One record, of any kind.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record<'a> {
    pub(crate) header: Header,
    pub(crate) body: &'a [u8],
}

impl<'a> Record<'a> {
    /// The record at the start of `bytes`.
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = Header::parse(bytes)?;
        let body = bytes.get(Header::SIZE..header.size.into())?;
        Some(Self { header, body })
    }

    /// The number of samples that this record reports as lost.
    pub(crate) fn lost(&self) -> u64 {
        let mut body = Cursor(self.body);
        let lost = match self.header.kind {
            PERF_RECORD_LOST => body.u64().and_then(|_id| body.u64()),
            PERF_RECORD_LOST_SAMPLES => body.u64(),
            _ => None,
        };
        lost.unwrap_or(0)
    }
}
