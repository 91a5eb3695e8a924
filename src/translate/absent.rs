// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Stands in for the translator in a build without one.

use super::outcome::{Left, Needs, Start};
use crate::guest::{Cpu, Vcpu};
use crate::spec::event::EventKind;
use crate::trace::Step;

/// There is none.
pub(crate) enum Translator {}

impl Translator {
    pub(crate) fn start(&mut self, _: &dyn Vcpu, _: &Cpu, _: &Needs) -> Start {
        match *self {}
    }

    pub(crate) fn go_on(&mut self, _: &dyn Vcpu) -> Option<(u64, u64)> {
        match *self {}
    }

    pub(crate) fn leave(&mut self, _: &dyn Vcpu) -> Option<Left> {
        match *self {}
    }

    pub(crate) fn counted(&self, _: EventKind) -> u64 {
        match *self {}
    }

    pub(crate) fn follow(&mut self, _: &[Step]) {}

    pub(crate) fn distrust(&mut self) {}
}
