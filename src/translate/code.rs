// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The pages of a copy's code, each with its marks.
//!
//! Blocks come in the order in which they first run, but a page takes only those from one page of the
//! program's. So code that runs together stays together, as the compiler laid it out.

use super::layout::CODE;
use super::marks::{Mark, Marks};
use super::memory::Part;
use crate::spec::x86::PAGE_SIZE;

const PAGE: u32 = PAGE_SIZE as u32;

/// The number of a page of code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PageNumber(u32);

#[derive(Default)]
struct Page {
    used: u32,
    marks: Marks,
}

/// One page is open. What is appended to it reaches the copy when it is closed.
pub(super) struct Code {
    pages: Vec<Page>,
    open: PageNumber,
    /// What has been appended, its offset, and the open page's marks.
    pub(super) bytes: Vec<u8>,
    start: u32,
    pub(super) marks: Marks,
    /// The bytes that the marks of closed pages take.
    marks_size: usize,
}

impl Code {
    /// Its first page is open.
    pub(super) fn new() -> Self {
        Self {
            pages: vec![Page::default()],
            open: PageNumber(0),
            bytes: Vec::new(),
            start: CODE,
            marks: Marks::default(),
            marks_size: 0,
        }
    }

    pub(super) fn offset(&self) -> u32 {
        self.start + self.bytes.len() as u32
    }

    /// The offset after the last page.
    pub(super) fn end(&self) -> u32 {
        CODE + PAGE * self.pages.len() as u32
    }

    /// The bytes of the host's memory that it takes.
    pub(super) fn size(&self) -> usize {
        self.pages.len() * (PAGE as usize + size_of::<Page>()) + self.marks_size
    }

    /// Whether the open page has room for `len` more bytes.
    pub(super) fn has_room(&self, len: u32) -> bool {
        self.offset() + len <= CODE + PAGE * (self.open.0 + 1)
    }

    /// Writes what has been appended into the copy.
    pub(super) fn flush(&mut self, part: Part) {
        assert!(self.has_room(0));
        part.write(self.start, &self.bytes);
        self.pages[self.open.0 as usize].used += self.bytes.len() as u32;
        self.start = self.offset();
        self.bytes.clear();
    }

    /// Opens `page` if it has room for `len` bytes, and otherwise puts a new one in its place.
    pub(super) fn open(&mut self, page: &mut Option<PageNumber>, len: u32, part: Part) {
        if *page == Some(self.open) && self.has_room(len) {
            return;
        }
        self.flush(part);
        self.marks_size += self.marks.size();
        self.pages[self.open.0 as usize].marks = std::mem::take(&mut self.marks);
        page.take_if(|number| self.pages[number.0 as usize].used + len > PAGE);
        self.open = *page.get_or_insert_with(|| {
            self.pages.push(Page::default());
            PageNumber(self.pages.len() as u32 - 1)
        });
        let open = &mut self.pages[self.open.0 as usize];
        self.start = CODE + PAGE * self.open.0 + open.used;
        self.marks = std::mem::take(&mut open.marks);
        self.marks_size -= self.marks.size();
    }

    /// Makes the displacement at offset `field` lead to offset `target`.
    pub(super) fn link(&mut self, field: u32, target: u32, part: Part) {
        match (self.start..self.offset()).contains(&field) {
            true => self.link_new(field, target),
            false => part.write(field, &displacement(field, target)),
        }
    }

    /// The same for one that has just been appended.
    pub(super) fn link_new(&mut self, field: u32, target: u32) {
        self.bytes[(field - self.start) as usize..][..4]
            .copy_from_slice(&displacement(field, target));
    }

    /// The way back from `offset`, if that is in the code.
    pub(super) fn mark(&self, offset: u64) -> Option<Mark> {
        let number = offset.checked_sub(CODE.into())? / PAGE_SIZE;
        let page = (self.pages.get(number as usize))
            .filter(|page| offset % PAGE_SIZE < page.used.into())?;
        match number == u64::from(self.open.0) {
            true => self.marks.at(offset as u32),
            false => page.marks.at(offset as u32),
        }
    }
}

fn displacement(field: u32, target: u32) -> [u8; 4] {
    target.wrapping_sub(field + 4).to_le_bytes()
}
