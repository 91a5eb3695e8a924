// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Records from the ring of Linux's own PEBS or IBS driver, all the way to a guest.
//!
//! A [`StandIn`] takes the vCPU's place. The guest has its first page of code and of data, and the
//! second ones play the VMM's. `docs/hosts.md` says how to run these tests.

use std::time::Duration;

use super::*;
use crate::counting::hardware::{Lap, Loop};
use crate::guest::Vcpu;
use crate::sample::{CounterId, Ring};
use crate::sampling::{RateLimiter, Sampler};
use crate::spec::x86::{PTE_USER, PTE_WRITABLE};
use crate::testing::stand_in::{CODE, DATA, Exit, StandIn};

const DS: u64 = 0xffff_fe00_0000_0000;
const BUFFER: u64 = DS + 0x100;
const WRAP: u64 = 1 << 48;

/// The loop's instructions: the offset, the offset of a load and of a store, and a branch's target.
type Row = (u64, Option<u64>, Option<u64>, Option<u64>);
const STACK: Option<u64> = Some(0x7f8);
const LOOP: [Row; 9] = [
    (0x00, Some(0), None, None),
    (0x03, None, Some(64), None),
    (0x07, None, STACK, Some(0x17)),
    (0x17, None, None, None),
    (0x18, STACK, None, Some(0x0c)),
    (0x0c, None, None, None),
    (0x0e, None, None, None),
    (0x10, None, None, Some(0x13)),
    (0x13, None, None, Some(0x00)),
];

/// The place in [`LOOP`] of the guest's instruction at `ip`.
#[track_caller]
fn place_of(ip: u64) -> usize {
    let place = LOOP.iter().position(|row| CODE[0] + row.0 == ip);
    place.unwrap_or_else(|| panic!("{ip:#x} is not in the guest's loop"))
}

/// A tracer that never answers, so that every sample is a record.
struct NoTracer;

impl Provider for NoTracer {
    fn ask(&mut self, _: &Overflow, _: &mut Stopped) -> Answer {
        Answer::Pass
    }
}

struct Rig {
    sampler: Sampler,
    process: StandIn,
    vcpu: FakeVcpu,
    device: Device,
    source: FakeSource,
    now: Instant,
}

impl Rig {
    fn new(model: Model, host_sampler: HostSampler) -> Self {
        let process = StandIn::new();
        let mut samplers = HostSamplers::find(model.identity());
        samplers.stand_in = Some(process.tracee.pid());
        let is_pebs = host_sampler == HostSampler::Pebs;
        let fields = Fields {
            address: true,
            levels: true,
            registers: is_pebs,
            branches: is_pebs,
            ..Fields::default()
        };
        let proven = vec![(host_sampler, fields)];
        let host = ProvenSamplers { samplers, proven };
        let records = HostRecords::new(host, process.kick(), Warnings::default());
        let limiter = RateLimiter::new(Duration::ZERO, Warnings::default()).only_frequencies();

        let mut vcpu = FakeVcpu::new();
        for page in [CODE[0], DATA[0], DS] {
            vcpu.map(page, PTE_USER | PTE_WRITABLE);
        }
        vcpu.poke(CODE[0], Loop::Plain.code());
        vcpu.cpu.ring = Ring::User;
        let backing = Backing {
            features: Feature::ALL.iter().copied().collect(),
            general_counters: 8,
        };
        Self {
            sampler: Sampler::new(Some(Box::new(records)), limiter),
            process,
            vcpu,
            device: Device::new(Profile::new(model.identity(), backing)),
            source: FakeSource::default(),
            now: Instant::now(),
        }
    }

    /// A Sapphire Rapids guest whose next load gives a record with memory, registers and 8 branches.
    fn with_pebs() -> Self {
        let mut rig = Self::new(Model::Spr, HostSampler::Pebs);
        rig.empty_buffer();
        rig.write(&[
            (0x600, DS),
            (0x3f2, 0x700_000b),
            (0x3f1, 1),
            (0x14ce, 0x7f_0005),
            (0x4c1, WRAP - 1),
            (0x186, 0x4_0041_81d0),
        ]);
        rig
    }

    fn empty_buffer(&self) {
        let area = [BUFFER, BUFFER, DS + 0x1000, DS + 0x1000, WRAP - 1];
        (self.vcpu).poke(DS + 0x20, &area.map(u64::to_le_bytes).concat());
    }

    /// A Zen 4 guest that samples every 16th operation.
    fn with_ibs() -> Self {
        let mut rig = Self::new(Model::Zen4, HostSampler::Ibs);
        rig.restart_ibs();
        rig
    }

    fn restart_ibs(&mut self) {
        self.write(&[(0xc001_1033, 1 << 19 | 1 << 17 | 1)]);
    }

    fn write(&mut self, msrs: &[(u32, u64)]) {
        for &(msr, value) in msrs {
            self.device.write_msr(msr, value, &mut self.source).unwrap();
        }
    }

    fn ibs_registers(&mut self) -> [u64; 7] {
        // Control, RIP, data, data 3, linear address, physical address and branch target.
        [0x33, 0x34, 0x35, 0x37, 0x38, 0x39, 0x3b].map(|low| {
            self.device
                .read_msr(0xc001_1000 + low, &mut self.source)
                .unwrap()
        })
    }

    fn kick(&mut self) {
        let guest = &mut Stopped {
            why: Stop::Kick,
            now: self.now,
            vcpu: &self.vcpu,
            device: &mut self.device,
            source: &mut self.source,
        };
        (self.sampler).stopped(CounterId::all().collect(), guest, &mut NoTracer);
    }

    /// Has the guest's counter overflow, and runs until a record is used, or `withheld` are kept
    /// back. Returns whether one was used.
    fn sample(&mut self, withheld: u64) -> bool {
        self.now += Duration::from_secs(1);
        self.source.run(16);
        self.kick();
        let mut stats = crate::stats::Stats::default();
        while stats.records == 0 && stats.records_withheld < withheld {
            assert_eq!(self.process.resume(), Exit::Kick, "{stats:?}");
            self.kick();
            stats += self.sampler.take_stats();
        }
        stats.records != 0
    }

    fn start(&mut self, code: u64, data: u64) {
        (self.process).start(Lap::new(Loop::Plain, 10_000_000), code, data);
    }

    fn assert_nothing_of_the_vmm(&mut self, also: &[u64]) {
        let words = self.vcpu.linear().read_words::<512>(DS).unwrap();
        for word in words.iter().chain(also) {
            assert!(![CODE[1], DATA[1]].contains(&(word & !0xfff)), "{word:#x}");
        }
    }
}

#[test]
#[ignore = "needs a PMU"]
fn intel_pebs_records_reach_the_ds_buffer_field_for_field() {
    let mut rig = Rig::with_pebs();
    rig.start(CODE[0], DATA[0]);
    for _ in 0..6 {
        rig.empty_buffer();
        assert!(rig.sample(100));
        // The basic group, the memory group, 18 registers, and 8 branches of three words.
        let record = rig.vcpu.linear().read_words::<50>(BUFFER).unwrap();
        println!("{record:x?}");
        let place = place_of(record[1]);
        assert_eq!((record[0] >> 48, record[2]), (8 * 50, 1));
        assert_eq!(Some(record[4] - DATA[0]), LOOP[place].1);

        let mut known = Lap::new(Loop::Plain, 0).registers(DATA[0]).general;
        let (general, left) = (&record[10..26], rig.process.rounds_left());
        assert!((left..left + 1000).contains(&general[6]), "{left}");
        known[6] = general[6];
        assert_eq!(general, known);

        let before = (0..).map(|age| LOOP[(place + 9 * 8 - age) % 9]);
        let taken = before.filter_map(|row| Some([row.0, row.3?].map(|at| CODE[0] + at)));
        for (entry, known) in record[26..].chunks(3).zip(taken) {
            assert_eq!(entry[..2], known);
        }
    }
}

#[test]
#[ignore = "needs a PMU"]
fn intel_pebs_records_of_the_vmm_are_withheld() {
    let mut rig = Rig::with_pebs();
    for (code, data) in [(CODE[1], DATA[0]), (CODE[0], DATA[1])] {
        rig.start(code, data);
        rig.sampler.cancel(&mut rig.device, &mut NoTracer);
        assert!(!rig.sample(4));
        assert_eq!(rig.vcpu.linear().read_words(DS + 0x28), Ok([BUFFER]));
    }
    rig.assert_nothing_of_the_vmm(&[]);
}

#[test]
#[ignore = "needs a PMU"]
fn amd_ibs_records_reach_the_registers_field_for_field() {
    let mut rig = Rig::with_ibs();
    rig.start(CODE[0], DATA[0]);
    // A load, a store and a taken branch.
    let mut seen = [false; 3];
    for _ in 0..100 {
        assert!(rig.sample(100));
        let registers = rig.ibs_registers();
        println!("{registers:x?}");
        let [control, ip, data, data3, address, physical, target] = registers;
        let (_, load, store, leads_to) = LOOP[place_of(ip)];
        assert_eq!((control >> 18 & 1, physical), (1, 0));
        // Silicon splits a call or a return into operations, and tags only one of them.
        let parts = [
            (data3 & 1 != 0, address, load.map(|at| DATA[0] + at)),
            (data3 & 2 != 0, address, store.map(|at| DATA[0] + at)),
            (data >> 35 & 1 != 0, target, leads_to.map(|at| CODE[0] + at)),
        ];
        assert_eq!(
            parts.iter().any(|p| p.0),
            parts.iter().any(|p| p.2.is_some())
        );
        for (seen, (is_set, value, known)) in seen.iter_mut().zip(parts) {
            assert!(!is_set || Some(value) == known);
            *seen |= is_set;
        }
        if seen == [true; 3] {
            return;
        }
        rig.restart_ibs();
    }
    panic!("{seen:?}");
}

#[test]
#[ignore = "needs a PMU"]
fn amd_ibs_records_of_the_vmm_are_withheld() {
    let mut rig = Rig::with_ibs();
    rig.start(CODE[1], DATA[0]);
    assert!(!rig.sample(4));
    assert_eq!(rig.ibs_registers()[1..], [0; 6]);

    // The guest's own instructions pass, unless they touch the VMM's data.
    rig.start(CODE[0], DATA[1]);
    for _ in 0..9 {
        rig.sampler.cancel(&mut rig.device, &mut NoTracer);
        assert!(rig.sample(100));
        let registers = rig.ibs_registers();
        assert_eq!(registers[3] & 3, 0, "{registers:x?}");
        rig.assert_nothing_of_the_vmm(&registers);
        rig.restart_ibs();
    }
}
