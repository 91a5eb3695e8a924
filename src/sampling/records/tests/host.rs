// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Choosing host events, decoding IBS, and keeping the host's addresses out.

use std::time::{Duration, Instant};

use super::*;
use crate::device::{Backing, Device, Profile, Source};
use crate::guest::Vcpu;
use crate::sample::{Branch, BranchKind, CounterId, MemoryAccess, Registers, Ring, Snoop};
use crate::sampling::RateLimiter;
use crate::sampling::provider::{Answer, Provider, Stop, Stopped};
use crate::sampling::records::host::{Refusal, adopt};
use crate::sampling::records::ibs::{self, Errata};
use crate::spec::models::Model;
use crate::spec::x86::{PTE_USER, PTE_WRITABLE};

const CODE: u64 = 0x40_1000;
const DATA: u64 = 0x60_0000;
const DS: u64 = 0xffff_fe00_0000_0000;
/// Where a host's VMM might be.
const VMM: u64 = 0x5555_dead_b000;

const ALL: Fields = Fields {
    address: true,
    levels: true,
    registers: true,
    branches: true,
    mispredictions: true,
    cycles: true,
};

fn trust(proven: &[(HostSampler, Fields)]) -> ProvenSamplers {
    ProvenSamplers {
        samplers: HostSamplers::of_any_host(),
        proven: proven.to_vec(),
    }
}

#[test]
fn a_request_goes_to_a_sampler_that_has_all_its_fields() {
    let mut bare = Fields::default();
    let sampler = |fields, overflow| {
        let spec =
            trust(&[(HostSampler::Ibs, fields), (HostSampler::Lbr, ALL)]).spec_for(&overflow);
        spec.map(|(spec, _)| spec.sampler)
    };
    let mut loads = precise(EventKind::LoadLatency);
    assert_eq!(sampler(bare, loads), Some(HostSampler::Ibs));
    loads.request.memory = true;
    assert_eq!(sampler(bare, loads), None);
    bare.address = true;
    assert_eq!(sampler(bare, loads), Some(HostSampler::Ibs));
    loads.request.registers = true;
    assert_eq!(sampler(bare, loads), None);
    assert_eq!(sampler(bare, precise(EventKind::CacheMisses)), None);

    let mut cycles = precise(EventKind::Cycles);
    cycles.request.branches = Some(USER_BRANCHES);
    assert_eq!(sampler(bare, cycles), None);
    cycles.request.precise = false;
    assert_eq!(sampler(bare, cycles), Some(HostSampler::Lbr));
    cycles.request.branches.as_mut().unwrap().rings = Rings::ALL;
    assert_eq!(sampler(bare, cycles), None);
}

#[test]
fn a_precise_event_never_excludes_the_host() {
    let mut loads = precise(EventKind::LoadLatency);
    loads.program.event.selector.extra = Some(30);
    let (spec, _) = trust(&[(HostSampler::Pebs, ALL)]).spec_for(&loads).unwrap();
    let attr = spec.attr();
    assert_eq!((attr.config, attr.config1), (0x1cd, 30));
    assert_eq!((attr.precise_ip(), attr.exclude_host()), (2, 0));
    assert_eq!(spec.leader, Some(0x8203));
}

/// The access of a Zen 3 load with these OP_DATA2 and OP_DATA3.
fn zen3_load(model: u32, data2: u64, data3: u64) -> MemoryAccess {
    let registers = [0, CODE, 0, data2, data3 | 1 << 17 | 1, DATA, VMM];
    let raw = [
        &[0xff, 3, 0, 0],
        &registers.map(u64::to_le_bytes).concat()[..],
    ]
    .concat();
    let sample = ibs::decode(&raw, Errata::of(0x19, model)).unwrap();
    assert_eq!(ibs::decode(&raw[..50], Errata::default()), None);
    sample.memory.unwrap()
}

#[test]
fn erratum_1293_voids_the_source_of_prefetches_and_joined_misses() {
    let (miss, l2_miss, joined, prefetch) = (1 << 7, 1 << 20, 1 << 16, 1 << 21);
    for (data3, affected, sound) in [
        (miss | joined, Level::FillBuffer, Level::L2),
        (miss | l2_miss | joined, Level::FillBuffer, Level::Dram),
        (miss | prefetch, Level::BeyondL1, Level::L2),
        (miss | l2_miss | prefetch, Level::BeyondL1, Level::Dram),
        (miss | l2_miss, Level::Dram, Level::Dram),
        (miss, Level::L2, Level::L2),
    ] {
        assert_eq!(zen3_load(0x0f, 3, data3).level, Some(affected));
        assert_eq!(zen3_load(0x21, 3, data3).level, Some(sound));
    }
}

#[test]
fn zen_3_tells_of_no_modified_line() {
    let snoop = |model| zen3_load(model, 2, 1 << 7 | 1 << 20).snoop;
    let expected = [None, None, Some(Snoop::HitModified)];
    assert_eq!([0x01, 0x50, 0x11].map(snoop), expected);
}

/// A guest in the loop `1: lodsb; jmp 2f; nop; 2: jmp 1b`, which hopes to learn the host's layout.
fn prying_guest() -> FakeVcpu {
    let mut vcpu = FakeVcpu::new();
    for page in [CODE, DATA, KERNEL, DS] {
        vcpu.map(page, PTE_USER | PTE_WRITABLE);
    }
    vcpu.poke(CODE, &[0xac, 0xeb, 0x01, 0x90, 0xeb, 0xfa]);
    vcpu.poke(KERNEL, &[0xc3]);
    (vcpu.cpu.rip, vcpu.cpu.ring) = (CODE, Ring::User);
    vcpu
}

fn record(ip: u64, address: u64, branches: &[(u64, u64)]) -> Sample {
    let branch = |&(from, to)| Branch {
        from,
        to,
        ring: Ring::User,
        mispredicted: Some(true),
        ..Branch::default()
    };
    Sample {
        ip,
        ring: Ring::User,
        exact: true,
        registers: Some(Registers {
            general: [VMM; 16],
            rflags: 2,
        }),
        memory: Some(MemoryAccess {
            address: Some(address),
            level: Some(Level::L2),
            ..MemoryAccess::default()
        }),
        branches: Some(branches.iter().map(branch).collect()),
        ..Sample::default()
    }
}

const BACK: (u64, u64) = (CODE + 4, CODE);
const FORTH: (u64, u64) = (CODE + 1, CODE + 4);

fn with_branches() -> Overflow {
    let mut overflow = precise(EventKind::Loads);
    overflow.request.branches = Some(USER_BRANCHES);
    overflow
}

#[test]
fn a_stack_ends_where_it_leaves_the_guests_path() {
    let mut vcpu = prying_guest();
    // A guest that has put a return at every address gets past all but the test of the path.
    vcpu.map(VMM, PTE_USER);
    vcpu.poke(VMM, &[0xc3; 64]);
    let kept = |ip, branches: &[_]| {
        let record = record(ip, DATA, branches);
        let sample = adopt((HostSampler::Pebs, ALL), record, &with_branches(), &vcpu).unwrap();
        sample.branches.unwrap().youngest_first().to_vec()
    };
    let stack = kept(CODE, &[BACK, FORTH, (VMM, VMM + 9), BACK]);
    assert_eq!(
        Vec::from_iter(stack.iter().map(|b| b.from)),
        [BACK.0, FORTH.0]
    );
    assert_eq!(stack[0].kind, Some(BranchKind::DirectJump));
    assert_eq!(kept(BACK.0, &[BACK, FORTH, BACK]).len(), 3);
    assert_eq!(kept(CODE, &[(FORTH.0, CODE), FORTH]).len(), 0);
}

#[test]
fn a_plain_record_has_to_be_of_the_instruction_that_the_guest_will_report() {
    let vcpu = prying_guest();
    let adopted = |ip| {
        let mut record = record(ip, DATA, &[]);
        record.exact = false;
        adopt((HostSampler::Lbr, ALL), record, &with_branches(), &vcpu).err()
    };
    assert_eq!([CODE, BACK.0].map(adopted), [None, Some(Refusal::Unsuited)]);
}

/// Records of a sampler whose registers the probe found wrong.
struct Planted(Vec<Sample>);

impl Provider for Planted {
    fn ask(&mut self, overflow: &Overflow, guest: &mut Stopped) -> Answer {
        let fields = Fields {
            registers: false,
            ..ALL
        };
        let adopted = adopt(
            (HostSampler::Pebs, fields),
            self.0.remove(0),
            overflow,
            guest.vcpu,
        );
        adopted.map_or(Answer::Nothing, Answer::Sample)
    }
}

/// Counts an event at every look.
struct Busy(u64);

impl Source for Busy {
    fn configure(&mut self, _: CounterId, _: Option<&Program>) {}

    fn total(&mut self, _: CounterId) -> u64 {
        self.0 += 1;
        self.0
    }

    fn overflow_at(&mut self, _: CounterId, _: Option<u64>) {}
}

#[test]
fn planted_host_addresses_never_reach_guest_memory() {
    let vcpu = prying_guest();
    let records = vec![
        record(KERNEL, DATA, &[]),
        record(VMM, DATA, &[]),
        record(CODE, KERNEL, &[]),
        record(CODE, VMM, &[]),
        record(CODE, DATA, &[BACK, FORTH, (VMM, CODE)]),
        record(CODE, DATA, &[BACK, (KERNEL, CODE)]),
        record(CODE, DATA, &[(BACK.0, VMM)]),
    ];
    let backing = Backing {
        features: Feature::ALL.iter().copied().collect(),
        general_counters: 8,
    };
    let mut device = Device::new(Profile::new(Model::Spr.identity(), backing));
    let (source, buffer) = (&mut Busy(0), DS + 0x100);
    let area = [buffer, buffer, DS + 0x1000, DS + 0x1000, u64::MAX];
    vcpu.poke(DS + 0x20, &area.map(u64::to_le_bytes).concat());
    // Precise loads of period 1, with the memory and register groups and four branches.
    for (msr, value) in [
        (0x600, DS),
        (0x3f2, 0x300_000b),
        (0x3f1, 1),
        (0x14ce, 0x7f_0005),
        (0x4c1, 0xffff_ffff_ffff),
        (0x186, 0x4_0041_81d0),
    ] {
        device.write_msr(msr, value, source).unwrap();
    }
    let limiter = RateLimiter::new(Duration::ZERO, Default::default()).only_frequencies();
    let mut sampler =
        crate::sampling::Sampler::new(Some(Box::new(Planted(records.clone()))), limiter);
    for _ in records {
        let guest = &mut Stopped {
            why: Stop::Kick,
            now: Instant::now(),
            vcpu: &vcpu,
            device: &mut device,
            source,
        };
        sampler.serve_all(guest, &mut Planted(Vec::new()));
    }

    let mut memory = vec![0; 16 << 20];
    vcpu.physical().read(0, &mut memory).unwrap();
    let words = memory.as_chunks().0;
    let count = |word: u64| words.iter().filter(|w| **w == word.to_le_bytes()).count();
    assert_eq!([KERNEL, VMM].map(count), [0, 0]);
    // The guest's own parts of the last three did arrive.
    assert_eq!([DATA, FORTH.0].map(count), [3, 1]);
}

/// `cpu-clock` stands in for IBS, so all its records are the host's own.
#[test]
fn the_hosts_own_records_are_withheld_until_the_tracer_takes_over() {
    let host = ProvenSamplers {
        samplers: HostSamplers::with_software_ibs(),
        proven: vec![(HostSampler::Ibs, ALL)],
    };
    // This signal is ignored by default.
    let kick = crate::sys::Kick::of_this_thread(libc::SIGURG);
    let mut records = HostRecords::new(host, kick, Warnings::default());
    let (cycles, start) = (precise(EventKind::Cycles), Instant::now());
    let awaits = |records: &mut HostRecords, why, millis| {
        let now = start + Duration::from_millis(millis);
        match ask(records, Model::Spr, &cycles, why, now) {
            Answer::Later => true,
            Answer::Pass => false,
            answer => panic!("{answer:?}"),
        }
    };
    assert!(
        awaits(&mut records, Stop::Kick, 0),
        "perf_event_paranoid is over 1"
    );
    while records.take_stats().records_withheld == 0 {
        assert!(awaits(&mut records, Stop::Kick, 1) && start.elapsed().as_secs() < 60);
    }
    assert!(!awaits(&mut records, Stop::Kick, 21));

    // After the guest has cut a wait short, the tracer gets the next turn.
    let stops = [
        Stop::Kick,
        Stop::Breakpoint,
        Stop::Msr,
        Stop::Kick,
        Stop::Kick,
    ];
    assert_eq!(
        stops.map(|why| awaits(&mut records, why, 30)),
        [true, true, false, false, true]
    );
    assert_eq!(records.take_stats().records, 0);
}
