// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Stands in for the translator in a build without one.

use super::outcome::{Left, Start};
use crate::guest::{Cpu, Vcpu};
use crate::spec::event::EventKind;

/// There is none.
pub(crate) enum Translator {}

impl Translator {
    pub(crate) fn start(&mut self, _: &dyn Vcpu, _: impl Iterator<Item = EventKind>) -> Start {
        match *self {}
    }

    pub(crate) fn leave(&mut self, _: &Cpu) -> Option<Left> {
        match *self {}
    }

    pub(crate) fn counted(&self, _: EventKind) -> u64 {
        match *self {}
    }

    pub(crate) fn distrust(&mut self) {}

    pub(crate) fn open_interrupts(&mut self) {}
}
