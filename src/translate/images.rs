// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tells the code of a program's or a library's file from code that was made at run time.
//!
//! A loader maps the file's header just below its code, and reads it. So the header can be found by
//! going back through the pages that are present, and it says where the file's code lies.

use std::hash::BuildHasher;
use std::sync::{Mutex, PoisonError};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use zerocopy::FromBytes;

use super::tables::Walk;
use crate::guest::{Access, Paging, Physical};
use crate::spec::x86::PAGE_SIZE;

/// The most pages and holes that one search passes.
const LONGEST_SEARCH: usize = 32_768;
const MOST_WITNESSES: usize = 14_000;

/// The start of an ELF file for 64 bits (System V ABI, chapter 4).
const MAGIC: [u8; 5] = *b"\x7fELF\x02";

#[derive(FromBytes)]
#[repr(C)]
struct FileHeader {
    _identification: [u8; 16],
    kind: u16,
    _up_to_entry: [u8; 14],
    segments_at: u64,
    _up_to_segment_size: [u8; 16],
    segments: u16,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    _offset: u64,
    address: u64,
    _physical_address: u64,
    file_size: u64,
    _rest: [u64; 2],
}

/// The pages of an executable segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Image {
    start: u64,
    end: u64,
    /// Its file can be run by itself, so it lasts as long as the process.
    pub(super) is_program: bool,
}

impl Image {
    pub(super) fn contains(&self, page: u64) -> bool {
        (self.start..self.end).contains(&page)
    }

    /// The segment that has `page`, if the header of its file is mapped.
    pub(super) fn find(page: u64, paging: Paging, guest: &dyn Physical) -> Option<Self> {
        let (mut address, mut bytes) = (page, [0; PAGE_SIZE as usize]);
        for _ in 0..LONGEST_SEARCH {
            let walk = Walk::new(address, Access::Read, paging, guest);
            match walk.frame {
                None => address = walk.start_of_entry(),
                Some(_) if !walk.is_clean() => break,
                Some(frame) => {
                    guest.read(frame, &mut bytes[..MAGIC.len()]).ok()?;
                    if bytes.starts_with(&MAGIC) {
                        guest.read(frame, &mut bytes).ok()?;
                        return Self::parse(&bytes, address, page);
                    }
                }
            }
            address = address.checked_sub(PAGE_SIZE)?;
        }
        None
    }

    /// `header` is the file's first page, which is at `address`.
    fn parse(header: &[u8], address: u64, page: u64) -> Option<Self> {
        let (file, _) = FileHeader::read_from_prefix(header).ok()?;
        let table = header
            .get(file.segments_at as usize..)?
            .chunks_exact(size_of::<Segment>());
        let segments = (table.take(file.segments.into()))
            .filter_map(|bytes| Segment::read_from_bytes(bytes).ok());
        let mut loaded = segments
            .clone()
            .filter(|segment| segment.kind == libc::PT_LOAD)
            .peekable();
        let shift = address.wrapping_sub(loaded.peek()?.address & !(PAGE_SIZE - 1));
        let is_program = file.kind == libc::ET_EXEC || { segments }
            .any(|segment| segment.kind == libc::PT_INTERP);
        let code = loaded.filter(|segment| segment.flags & libc::PF_X != 0);
        let mut images = code.map(|segment| {
            let start = shift.wrapping_add(segment.address);
            Self {
                start: start & !(PAGE_SIZE - 1),
                end: start.wrapping_add(segment.file_size),
                is_program,
            }
        });
        images.find(|image| image.contains(page))
    }
}

/// The pages that any vCPU has found in an image, by a hash of their address, frame and bytes.
///
/// A child of `fork` has its parent's files, but maps no page of them before it uses that.
#[derive(Debug, Default)]
pub(super) struct Witnesses(Mutex<HashMap<u64, Image>>, RandomState);

impl Witnesses {
    pub(super) fn hash(&self, bytes: &[u8]) -> u64 {
        self.1.hash_one(bytes)
    }

    /// The image that such a page was seen in, or else the one that `find` gives.
    pub(super) fn image_of(
        &self,
        page: [u64; 3],
        find: impl FnOnce() -> Option<Image>,
    ) -> Option<Image> {
        let key = self.1.hash_one(page);
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let seen = known().get(&key).copied();
        seen.or_else(|| {
            let (image, mut known) = (find()?, known());
            if known.len() == MOST_WITNESSES {
                known.clear();
            }
            known.insert(key, image);
            Some(image)
        })
    }
}
