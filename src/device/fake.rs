// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Processors and a source, for tests that need no host.

use super::{Program, Source, Topdown};
use crate::sample::CounterId;
use crate::spec::identity::{Identity, Vendor};
use crate::spec::models::Model;

pub(super) const SKYLAKE: Identity = identity(Vendor::Intel, 6, 0x55);
pub(super) const EMERALD_RAPIDS: Identity = identity(Vendor::Intel, 6, 0xcf);
pub(super) const HASWELL: Identity = identity(Vendor::Intel, 6, 0x3f);
pub(super) const ZEN_1: Identity = identity(Vendor::Amd, 0x17, 0x01);
pub(super) const ZEN_2: Identity = identity(Vendor::Amd, 0x17, 0x31);
pub(super) const ZEN_3: Identity = identity(Vendor::Amd, 0x19, 0x01);
pub(super) const ZEN_5: Identity = identity(Vendor::Amd, 0x1a, 0x02);

pub(super) const fn identity(vendor: Vendor, family: u32, model: u32) -> Identity {
    Identity {
        vendor,
        family,
        model,
        stepping: 1,
    }
}

pub(super) fn identities() -> impl Iterator<Item = Identity> {
    let named = Model::ALL.iter().map(|model| model.identity());
    named.chain([SKYLAKE, EMERALD_RAPIDS, HASWELL, ZEN_1, ZEN_2, ZEN_3, ZEN_5])
}

/// A source that counts when told to, and holds the device to its contract.
#[derive(Clone, Default)]
pub(super) struct FakeSource {
    pub(super) programs: [Option<Program>; CounterId::COUNT],
    pub(super) totals: [u64; CounterId::COUNT],
    pub(super) overflows: [Option<u64>; CounterId::COUNT],
    pub(super) topdown: Topdown,
    pub(super) calls: u32,
    pub(super) configurations: u32,
}

impl FakeSource {
    /// Lets every total advance, as a source's do whether the guest's counters run or not.
    pub(super) fn run(&mut self, events: u64) {
        for total in &mut self.totals {
            *total = total.saturating_add(events);
        }
    }

    /// The events until the source would wake the vCPU for `counter`.
    pub(super) fn distance(&self, counter: CounterId) -> Option<u64> {
        let total = self.totals[counter.index()];
        self.overflows[counter.index()].map(|at| at.saturating_sub(total))
    }
}

impl Source for FakeSource {
    fn configure(&mut self, counter: CounterId, program: Option<&Program>) {
        let index = counter.index();
        assert_ne!(self.programs[index].as_ref(), program);
        assert_eq!(self.overflows[index], None, "configured while running");
        self.programs[index] = program.copied();
        self.calls += 1;
        self.configurations += 1;
        // A new program may start from any total.
        self.totals[index] = u64::from(self.calls % 7) * 1000;
    }

    fn total(&mut self, counter: CounterId) -> u64 {
        assert!(self.programs[counter.index()].is_some());
        self.calls += 1;
        self.totals[counter.index()]
    }

    fn overflow_at(&mut self, counter: CounterId, total: Option<u64>) {
        assert!(self.programs[counter.index()].is_some());
        self.calls += 1;
        self.overflows[counter.index()] = total;
    }

    fn topdown(&mut self) -> Option<Topdown> {
        assert!(self.programs[CounterId::fixed(3).unwrap().index()].is_some());
        self.calls += 1;
        Some(self.topdown)
    }
}
