// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The string instructions. One that repeats is a single step, as it is to a PMU.

use std::ops::Range;

use super::ahead::Ahead;
use super::alu;
use super::execute::Execution;
use super::known::Part;
use super::op::{Repeat, Stop, Text};
use crate::guest::Access;
use crate::spec::x86::{RAX, RCX, RDI, RFLAGS_DF, RSI};

/// Beyond this, the vCPU is quicker even with the exit that it takes.
const MAX_REPEATS: u64 = 128;

/// The elements that a register points to in turn.
#[derive(Clone, Copy)]
struct Run {
    first: u64,
    /// The element's size, negated if addresses go down.
    stride: i64,
}

impl Run {
    fn at(self, index: u64) -> u64 {
        self.first
            .wrapping_add_signed(self.stride * index.cast_signed())
    }

    /// The addresses of the first `count` elements, which are at least one.
    fn range(self, count: u64) -> Result<Range<u64>, Stop> {
        let start = self.at(if self.stride < 0 { count - 1 } else { 0 });
        let end = start.checked_add(self.stride.unsigned_abs() * count);
        Ok(start..end.ok_or(Stop)?)
    }
}

impl Execution<'_, Ahead<'_>> {
    #[inline(never)]
    pub(super) fn text(&mut self, text: Text, repeat: Repeat) -> Result<(), Stop> {
        let count = match repeat {
            Repeat::Once => 1,
            _ => self.known.full(RCX).ok_or(Stop)?,
        };
        (self.load, self.store) = (0..0, 0..0);
        if count == 0 {
            return Ok(());
        }
        let down = self.known.flag(RFLAGS_DF).ok_or(Stop)?;
        let stride = i64::from(self.op.size) * if down { -1 } else { 1 };
        let run = |used: bool, register| match self.known.full(register) {
            _ if !used => Ok(None),
            first => first.map(|first| Some(Run { first, stride })).ok_or(Stop),
        };
        let source = run(!matches!(text, Text::Stos | Text::Scas), RSI)?;
        let destination = run(text != Text::Lods, RDI)?;
        let done = match (text, destination) {
            (Text::Cmps | Text::Scas, Some(other)) => self.scan(source, other, count, repeat)?,
            _ => self.copy(source, destination, count)?,
        };
        for (register, run) in [(RSI, source), (RDI, destination)] {
            if let Some(run) = run {
                self.known.set_full(register, Some(run.at(done)));
            }
        }
        if repeat != Repeat::Once {
            self.known.set_full(RCX, Some(count - done));
        }
        Ok(())
    }

    /// An element of `run`, or else the accumulator.
    fn element(&mut self, run: Option<Run>, index: u64) -> Result<Option<u64>, Stop> {
        match run {
            Some(run) => {
                self.machine
                    .overlay
                    .load(self.machine.memory, run.at(index), self.op.size)
            }
            None => Ok(self.known.get(Part::low(RAX, self.op.size))),
        }
    }

    fn copy(&mut self, from: Option<Run>, to: Option<Run>, count: u64) -> Result<u64, Stop> {
        if count > MAX_REPEATS {
            return Err(Stop);
        }
        let (memory, size) = (self.machine.memory, self.op.size);
        self.load = from.map_or(Ok(0..0), |run| run.range(count))?;
        self.store = to.map_or(Ok(0..0), |run| run.range(count))?;
        self.machine
            .overlay
            .reserve(memory, &self.load, Access::Read)?;
        self.machine
            .overlay
            .reserve(memory, &self.store, Access::Write)?;
        for index in 0..count {
            let value = self.element(from, index)?;
            match to {
                Some(to) => self
                    .machine
                    .overlay
                    .store(memory, to.at(index), size, value)?,
                None => self.known.set(Part::low(RAX, size), value),
            }
        }
        Ok(count)
    }

    /// Returns how many elements were compared.
    fn scan(&mut self, a: Option<Run>, b: Run, count: u64, repeat: Repeat) -> Result<u64, Stop> {
        for done in 1..=MAX_REPEATS {
            let pair = self
                .element(a, done - 1)?
                .zip(self.element(Some(b), done - 1)?);
            let (left, right) = pair.ok_or(Stop)?;
            if done == count || (left == right) != (repeat == Repeat::WhileEqual) {
                // CMPS has no store, so its second load is reported in that place.
                self.load = a.unwrap_or(b).range(done)?;
                self.store = b.range(done)?;
                let (_, flags) = alu::subtract(left, right, false, self.op.size);
                self.known.set_flags(flags);
                return Ok(done);
            }
        }
        Err(Stop)
    }
}
