// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The machine on which a forecast runs: a private copy, parts of which may be unknown.

use super::alu::Flags;
use super::execute::{Execution, Machine};
use super::op::{Action, Stop};
use super::overlay::{LINE, Overlay};
use super::ymm::Vector;
use crate::guest::{Access, Linear};

pub(super) struct Ahead<'a> {
    pub(super) vectors: &'a mut [Vector; 16],
    pub(super) overlay: &'a mut Overlay,
    pub(super) memory: &'a Linear<'a>,
}

impl Machine for Ahead<'_> {
    const FORECASTS: bool = true;

    #[inline]
    fn load(&mut self, address: u64, size: u8) -> Result<Option<u64>, Stop> {
        self.overlay.load(self.memory, address, size)
    }

    #[inline]
    fn store(&mut self, address: u64, size: u8, value: Option<u64>) -> Result<(), Stop> {
        self.overlay.store(self.memory, address, size, value)
    }

    fn run_other(execution: &mut Execution<Self>) -> Result<(), Stop> {
        match execution.op.action {
            Action::Opaque {
                general,
                vectors,
                flags,
            } => execution.forget(general, vectors, flags),
            Action::Simd { simd, vex } => execution.simd(simd, vex),
            Action::Text(text, repeat) => execution.text(text, repeat),
            _ => Err(Stop),
        }
    }
}

impl Execution<'_, Ahead<'_>> {
    fn forget(&mut self, general: u16, vectors: u16, flags: u16) -> Result<(), Stop> {
        let (memory, overlay) = (self.machine.memory, &mut *self.machine.overlay);
        overlay.reserve(memory, &self.load, Access::Read)?;
        if !self.store.is_empty() {
            let bytes = &[0; LINE][..self.op.store.size.into()];
            overlay.write(memory, self.store.start, bytes, u64::MAX)?;
        }
        for number in (0..16).filter(|number| general >> number & 1 != 0) {
            self.known.set_full(number, None);
        }
        for number in (0..16).filter(|number| vectors >> number & 1 != 0) {
            self.machine.vectors[number] = Vector::UNKNOWN;
        }
        self.known.set_flags(Flags::unknown(flags.into()));
        Ok(())
    }
}
