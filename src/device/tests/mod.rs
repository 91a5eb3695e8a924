// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The device against a fake source and a fake vCPU.
//!
//! Registers and fields are spelt as numbers from the manuals, so that `spec` is under test too.

mod amd;
mod counters;
mod lbr;
mod memory;
mod pebs;
mod profile;
mod state;

use super::pmu::GeneralProtection;
use super::*;
use crate::guest::Vcpu;
use crate::sample::{
    Branch, BranchKind, CounterId, CounterSet, MemoryAccess, Request, Ring, Sample,
};
use crate::spec::event::EventKind;
use crate::spec::identity::Identity;
use crate::spec::models::Model;
use crate::spec::x86::PTE_WRITABLE;
use crate::testing::identities::*;
use crate::testing::source::FakeSource;
use crate::testing::vcpu::FakeVcpu;

const WRAP: u64 = 1 << 48;

const SELECT: u32 = 0x186;
const DEBUGCTL: u32 = 0x1d9;
const FIXED: u32 = 0x309;
const FIXED_CTRL: u32 = 0x38d;
const STATUS: u32 = 0x38e;
const GLOBAL: u32 = 0x38f;
const ACK: u32 = 0x390;
const PEBS_ENABLE: u32 = 0x3f1;
const DATA_CFG: u32 = 0x3f2;
const COUNTER: u32 = 0x4c1;
const DS_AREA: u32 = 0x600;
const LBR_CTL: u32 = 0x14ce;

/// A selector's enable, for both rings.
const ON: u64 = 0x43_0000;
const INT: u64 = 1 << 20;
const ADAPTIVE: u64 = 1 << 34;
const ALL_BRANCHES: u64 = 0x7f_0007;

const DS: u64 = 0xffff_fe00_0000_1000;
const BUFFER: u64 = 0xffff_fe00_0001_0000;
const BUFFER_LEN: u64 = 0x3000;

/// The profile on a source that backs all but `missing`.
fn profile(identity: Identity, missing: &[Feature]) -> Profile {
    let features = Feature::ALL
        .iter()
        .copied()
        .filter(|f| !missing.contains(f));
    Profile::new(
        identity,
        Backing {
            features: features.collect(),
            general_counters: 8,
        },
    )
}

fn general(number: u32) -> CounterId {
    CounterId::general(number).unwrap()
}

fn fixed(number: u32) -> CounterId {
    CounterId::fixed(number).unwrap()
}

fn sample(ip: u64) -> Sample {
    Sample {
        ip,
        exact: true,
        ..Sample::default()
    }
}

fn memory_sample(access: MemoryAccess) -> Sample {
    Sample {
        memory: Some(access),
        ..sample(0x1000)
    }
}

fn branch(from: u64, kind: BranchKind) -> Branch {
    Branch {
        from,
        to: from + 0x100,
        ring: Ring::User,
        kind: Some(kind),
        ..Branch::default()
    }
}

struct Rig {
    device: Device,
    source: FakeSource,
    vcpu: FakeVcpu,
}

impl Rig {
    fn new(model: Model) -> Self {
        Self::with(profile(model.identity(), &[]))
    }

    fn with(profile: Profile) -> Self {
        let mut vcpu = FakeVcpu::new();
        // In descending order, so that neighbouring pages are not contiguous.
        for page in [BUFFER + 0x2000, BUFFER + 0x1000, BUFFER, DS] {
            vcpu.map(page, PTE_WRITABLE);
        }
        Self {
            device: Device::new(profile),
            source: FakeSource::default(),
            vcpu,
        }
    }

    fn try_read(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        self.device.read_msr(index, &mut self.source)
    }

    #[track_caller]
    fn read(&mut self, index: u32) -> u64 {
        self.try_read(index).unwrap()
    }

    fn faults(&mut self, index: u32, value: u64) -> bool {
        self.device
            .write_msr(index, value, &mut self.source)
            .is_err()
    }

    #[track_caller]
    fn write(&mut self, index: u32, value: u64) {
        assert!(!self.faults(index, value), "{value:#x} to {index:#x}");
    }

    fn rdpmc(&mut self, ecx: u32) -> Option<u64> {
        self.device.rdpmc(ecx, &mut self.source).ok()
    }

    fn run(&mut self, events: u64) {
        self.source.run(events);
    }

    fn distance(&self, counter: CounterId) -> Option<u64> {
        self.source.distance(counter)
    }

    fn kind(&self, counter: CounterId) -> Option<EventKind> {
        self.source.programs[counter.index()].map(|program| program.event.kind)
    }

    fn request(&self, counter: CounterId) -> Request {
        self.device.describe(counter).unwrap().request
    }

    fn due(&mut self) -> CounterSet {
        self.device.sync(&mut self.source);
        self.device.due()
    }

    /// Runs for `events`, and serves what is then due.
    fn serve(&mut self, events: u64, sample: Option<&Sample>) {
        self.run(events);
        let due = self.due();
        self.device
            .overflow(due, sample, &self.vcpu, &mut self.source);
    }

    fn record(&mut self, branch: Branch) {
        self.device.record_branch(&branch, &mut self.source);
    }

    fn tally(&mut self) -> (u64, u64) {
        let tally = self.device.take_tally();
        (tally.samples, tally.dropped)
    }

    fn poke(&self, address: u64, words: &[u64]) {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.vcpu.poke(address, &bytes);
    }

    fn peek(&self, address: u64) -> u64 {
        self.vcpu.linear().read_words::<1>(address).unwrap()[0]
    }

    /// Starts general counter 0 as a profiler does, to interrupt after `period` events.
    fn start_sampling(&mut self, period: u64) {
        self.write(COUNTER, WRAP - period);
        self.write(SELECT, ON | INT | 0x3c);
    }

    /// Sets up an empty buffer that interrupts once it holds `threshold` bytes.
    fn start_buffer(&mut self, threshold: u64) {
        self.poke(
            DS + 0x20,
            &[BUFFER, BUFFER, BUFFER + BUFFER_LEN, BUFFER + threshold],
        );
        self.write(DS_AREA, DS);
    }

    /// Adds a precise general counter, which reloads itself.
    fn start_precise(&mut self, number: u32, event: u64, period: u64) {
        self.poke(DS + 0x40 + 8 * u64::from(number), &[WRAP - period]);
        self.write(COUNTER + number, WRAP - period);
        let enabled = self.read(PEBS_ENABLE);
        self.write(PEBS_ENABLE, enabled | 1 << number);
        self.write(SELECT + number, ON | event);
    }

    /// Empties the buffer, and returns what it held.
    fn drain(&self) -> Vec<u64> {
        let addresses = (BUFFER..self.peek(DS + 0x28)).step_by(8);
        self.poke(DS + 0x28, &[BUFFER]);
        addresses.map(|address| self.peek(address)).collect()
    }

    /// Saves the device, and restores it onto a new source.
    fn migrate(&mut self) {
        let state = self.device.state(&mut self.source);
        self.source = FakeSource::default();
        self.device = Device::from_state(self.device.profile, &state, &mut self.source).unwrap();
        assert_eq!(self.device.state(&mut self.source), state);
    }
}
