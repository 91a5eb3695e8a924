// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The sampler, with a guest that drives its PMU as a profiler does, in simulated time.

mod rate_limit;
mod sampler;
#[cfg(feature = "tracer")]
mod traced;

use std::time::{Duration, Instant};

use super::provider::{Answer, Provider, Stop, Stopped};
use super::{RateLimiter, Sampler};
use crate::device::{Backing, Device, Feature, Overflow, Profile};
use crate::guest::Vcpu;
use crate::sample::{CounterId, Ring};
use crate::spec::models::Model;
use crate::spec::x86::PTE_WRITABLE;
use crate::testing::machine::{USER_CODE, machine};
use crate::testing::source::FakeSource;
use crate::testing::vcpu::FakeVcpu;
use crate::warnings::Warnings;

const WRAP: u64 = 1 << 48;
const SELECT: u32 = 0x186;
const GLOBAL: u32 = 0x38f;
const ACK: u32 = 0x390;
const PEBS_ENABLE: u32 = 0x3f1;
const COUNTER: u32 = 0x4c1;
const LBR_CTL: u32 = 0x14ce;

/// Selectors for ring 3's cycles and loads.
const CYCLES: u64 = 0x41_003c;
const LOADS: u64 = 0x41_81d0;
const INT: u64 = 1 << 20;
const ENABLE: u64 = 1 << 22;

const DS: u64 = 0xffff_fe00_0000_0000;
const BUFFER: u64 = DS + 0x1000;
const BUFFER_PAGES: u64 = 4;
const RECORD_LEN: u64 = 32;

/// Gives the answers of a closure.
struct Scripted<F>(F);

impl<F: FnMut(&mut Stopped) -> Answer + Send> Provider for Scripted<F> {
    fn ask(&mut self, _: &Overflow, guest: &mut Stopped) -> Answer {
        self.0(guest)
    }
}

/// A guest in ring 3 whose events are nanoseconds.
struct Guest {
    sampler: Sampler,
    tracer: Box<dyn Provider>,
    device: Device,
    source: FakeSource,
    vcpu: FakeVcpu,
    warnings: Warnings,
    now: Instant,
    /// The last wait that the sampler asked for.
    wait: Option<Duration>,
}

impl Guest {
    fn new(records: Option<Box<dyn Provider>>, tracer: impl Provider + 'static) -> Self {
        let backing = Backing {
            features: Feature::ALL.iter().copied().collect(),
            general_counters: 8,
        };
        let (mut vcpu, warnings) = (machine(), Warnings::default());
        (vcpu.cpu.ring, vcpu.cpu.rip) = (Ring::User, USER_CODE);
        for page in 0..=BUFFER_PAGES {
            vcpu.map(DS + 0x1000 * page, PTE_WRITABLE);
        }
        let limiter = RateLimiter::new(Duration::ZERO, warnings.clone());
        Self {
            sampler: Sampler::new(records, limiter),
            tracer: Box::new(tracer),
            device: Device::new(Profile::new(Model::Spr.identity(), backing)),
            source: FakeSource::default(),
            vcpu,
            warnings,
            now: Instant::now(),
            wait: None,
        }
    }

    fn stop(&mut self, why: Stop) {
        let guest = &mut Stopped {
            why,
            now: self.now,
            vcpu: &self.vcpu,
            device: &mut self.device,
            source: &mut self.source,
        };
        let fair = CounterId::all().filter(|_| why == Stop::Kick).collect();
        self.wait = (self.sampler).stopped(fair, guest, &mut *self.tracer);
    }

    fn write(&mut self, index: u32, value: u64) {
        (self.device.write_msr(index, value, &mut self.source)).unwrap();
        self.stop(Stop::Msr);
    }

    fn poke(&self, address: u64, words: &[u64]) {
        let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        self.vcpu.poke(address, &bytes);
    }

    /// Starts counter 0. Without [`INT`] in `select`, each PEBS record interrupts.
    fn start(&mut self, select: u64, period: u64) {
        self.write(GLOBAL, 0);
        let end = BUFFER + 0x1000 * BUFFER_PAGES;
        self.poke(
            DS + 0x20,
            &[BUFFER, BUFFER, end, BUFFER + RECORD_LEN, WRAP - period],
        );
        self.write(0x600, DS);
        self.write(PEBS_ENABLE, (select & INT == 0).into());
        self.write(COUNTER, WRAP - period);
        self.write(SELECT, select);
        self.write(GLOBAL, 1);
    }

    fn run(&mut self, nanoseconds: u64) {
        self.source.run(nanoseconds);
        self.now += Duration::from_nanos(nanoseconds);
    }

    /// Runs until the source would kick. Returns the time that took.
    fn run_to_kick(&mut self) -> u64 {
        let due = self.source.distance(CounterId::general(0).unwrap());
        let wait = self.wait.take().unwrap_or_default().as_nanos() as u64;
        let time = due.unwrap_or(0).max(wait);
        self.run(time);
        self.stop(Stop::Kick);
        time
    }

    /// Empties the PEBS buffer, and returns the instruction of each record.
    fn drain(&mut self) -> Vec<u64> {
        let word = |address| self.vcpu.linear().read_words::<1>(address).unwrap()[0];
        let records = (BUFFER..word(DS + 0x28)).step_by(RECORD_LEN as usize);
        let ips = records.map(|record| word(record + 8)).collect();
        self.poke(DS + 0x28, &[BUFFER]);
        ips
    }
}
