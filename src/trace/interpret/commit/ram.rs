// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The memory that the executor may touch.
//!
//! That is RAM in the kernel's own pages, which the page tables already mark accessed and, for a
//! store, dirty. So no access has a side effect, or depends on SMAP or protection keys.

use vm_memory::GuestMemory;

use super::super::execute::{Execution, Machine};
use super::super::op::{Action, Repeat, Stop, Text};
use crate::guest::{Access, Linear, PageFrame, Paging};
use crate::spec::x86::{LARGE_PAGE, PAGE_SIZE, RAX, RCX, RDI, RFLAGS_DF, RSI};

const TLB_ENTRIES: usize = 64;
const LARGE_ENTRIES: usize = 16;
/// The most frames that a run writes to, and the most that it executes.
const MOST_FRAMES: usize = 64;

/// A page's number, and its frame.
type Translation<'a, M> = (u64, PageFrame<'a, M>);

/// The guest's memory, for one run. With its interrupts closed, the vCPU cannot be told to flush its
/// TLB meanwhile, so no other vCPU relies on a change of the page tables.
pub(super) struct Ram<'a, M: GuestMemory> {
    memory: &'a M,
    paging: Paging,
    /// By kind of access.
    tlb: [[Option<Translation<'a, M>>; TLB_ENTRIES]; 3],
    /// The same for large pages: the number of one, and the address of its frame.
    large: [[Option<(u64, u64)>; LARGE_ENTRIES]; 3],
    written: FrameSet,
    executed: FrameSet,
}

struct FrameSet {
    frames: [u64; MOST_FRAMES],
    len: usize,
}

impl FrameSet {
    const EMPTY: Self = Self {
        frames: [0; MOST_FRAMES],
        len: 0,
    };

    fn contains(&self, frame: u64) -> bool {
        self.frames[..self.len].contains(&frame)
    }

    /// Adds `frame`, unless there is no room or `other` has it.
    fn claim(&mut self, frame: u64, other: &Self) -> Option<()> {
        if !self.contains(frame) {
            *self
                .frames
                .get_mut(self.len)
                .filter(|_| !other.contains(frame))? = frame;
            self.len += 1;
        }
        Some(())
    }
}

impl<'a, M: GuestMemory> Ram<'a, M> {
    pub(super) fn new(memory: &'a M, paging: Paging) -> Self {
        Self {
            memory,
            paging,
            tlb: [const { [const { None }; TLB_ENTRIES] }; 3],
            large: [[None; LARGE_ENTRIES]; 3],
            written: FrameSet::EMPTY,
            executed: FrameSet::EMPTY,
        }
    }

    /// The frame that holds `address`, and its offset in that.
    #[inline(always)]
    fn locate(&mut self, address: u64, access: Access) -> Option<(&PageFrame<'a, M>, usize)> {
        let page = address / PAGE_SIZE;
        let slot = (page.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize % TLB_ENTRIES;
        if !matches!(self.tlb[access as usize][slot], Some((known, _)) if known == page) {
            self.open(page, access, slot)?;
        }
        let (_, frame) = self.tlb[access as usize][slot].as_ref()?;
        Some((frame, (address % PAGE_SIZE) as usize))
    }

    #[cold]
    #[inline(never)]
    fn open(&mut self, page: u64, access: Access, slot: usize) -> Option<()> {
        let address = self.translate(page * PAGE_SIZE, access)?;
        // Code that this run has changed, or might, is left to the vCPU.
        match access {
            Access::Read => {}
            Access::Write => self.written.claim(address, &self.executed)?,
            Access::Execute => self.executed.claim(address, &self.written)?,
        }
        let frame = PageFrame::open(self.memory, address, access == Access::Write)?;
        self.tlb[access as usize][slot] = Some((page, frame));
        Some(())
    }

    /// Most of a kernel's code and data lie in a few large pages, each of which takes only one walk.
    fn translate(&mut self, address: u64, access: Access) -> Option<u64> {
        let (number, offset) = (address / LARGE_PAGE, address % LARGE_PAGE);
        let known = &mut self.large[access as usize][number as usize % LARGE_ENTRIES];
        if let Some((_, frame)) = known.filter(|(known, _)| *known == number) {
            return Some(frame + offset);
        }
        let linear = Linear::new(self.memory, self.paging);
        let (physical, is_large) = linear.translate_marked(address, access).ok()?;
        if is_large {
            *known = Some((number, physical - offset));
        }
        Some(physical)
    }

    /// The quadword of code at `address`, which is aligned.
    #[inline(always)]
    pub(super) fn fetch(&mut self, address: u64) -> Option<u64> {
        let (frame, offset) = self.locate(address, Access::Execute)?;
        frame.load(offset, 8)
    }

    #[inline(always)]
    pub(super) fn read(&mut self, address: u64, size: u8) -> Option<u64> {
        let (frame, offset) = self.locate(address, Access::Read)?;
        frame.load(offset, size)
    }

    #[inline(always)]
    pub(super) fn write(&mut self, address: u64, size: u8, value: u64) -> Option<()> {
        let (frame, offset) = self.locate(address, Access::Write)?;
        frame.store(offset, size, value)
    }
}

impl<M: GuestMemory> Machine for Ram<'_, M> {
    const FORECASTS: bool = false;

    fn load(&mut self, address: u64, size: u8) -> Result<Option<u64>, Stop> {
        self.read(address, size).map(Some).ok_or(Stop)
    }

    fn store(&mut self, address: u64, size: u8, value: Option<u64>) -> Result<(), Stop> {
        self.write(address, size, value.ok_or(Stop)?).ok_or(Stop)
    }

    /// Moves or stores one element upwards. The instruction then repeats, as after an interrupt.
    #[inline]
    fn run_other(execution: &mut Execution<Self>) -> Result<(), Stop> {
        let (op, known) = (execution.op, &mut *execution.known);
        let (Action::Text(text @ (Text::Movs | Text::Stos), repeat), Some(false)) =
            (op.action, known.flag(RFLAGS_DF))
        else {
            return Err(Stop);
        };
        let count = known.full(RCX).filter(|_| repeat != Repeat::Once);
        if count == Some(0) {
            return Ok(());
        }
        let value = match text {
            Text::Movs => execution.machine.load(execution.load.start, op.size)?,
            _ => known.full(RAX),
        };
        (execution.machine).store(execution.store.start, op.size, value)?;
        known.set_full(RDI, Some(execution.store.end));
        if text == Text::Movs {
            known.set_full(RSI, Some(execution.load.end));
        }
        if let Some(count) = count {
            known.set_full(RCX, Some(count - 1));
            execution.target =
                (count > 1).then_some(execution.following.wrapping_sub(op.len.into()));
        }
        Ok(())
    }
}
