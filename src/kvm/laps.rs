// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs the known guest of the counters' probe in a throwaway VM.

use std::io;

use kvm_bindings::kvm_regs;
use kvm_ioctls::Kvm;

use super::entries::Entries;
use super::error::Error;
use super::trial::{CODE, DATA, Trial};
use super::view::set_registers;
use crate::counting::hardware::{KnownGuest, Lap};

/// The VM is made for the first lap, so a host without a PMU is spared it.
pub(super) struct Laps<'a> {
    kvm: &'a Kvm,
    guest: Option<(Trial, Option<Entries>)>,
}

impl<'a> Laps<'a> {
    pub(super) fn new(kvm: &'a Kvm) -> Self {
        Self { kvm, guest: None }
    }

    fn try_run(&mut self, lap: Lap) -> Result<Option<u64>, Error> {
        let (trial, entries) = match &mut self.guest {
            Some(guest) => guest,
            None => {
                let trial = Trial::new(self.kvm)?;
                let entries = trial.entries();
                self.guest.insert((trial, entries))
            }
        };
        let mut regs = kvm_regs::default();
        set_registers(&mut regs, CODE, &lap.registers(DATA));
        trial.start_in_ring_3(lap.of.code(), regs)?;
        let count = || entries.as_ref()?.count();
        let before = count();
        trial.lap()?;
        Ok(count().zip(before).map(|(after, before)| after - before))
    }
}

impl KnownGuest for Laps<'_> {
    fn run(&mut self, lap: Lap) -> io::Result<Option<u64>> {
        self.try_run(lap).map_err(io::Error::other)
    }
}
