// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hostile recordings and ring buffers, for the parser and the decoders behind it.

use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use perf_event_open_sys::bindings::{
    PERF_RECORD_SAMPLE, PERF_SAMPLE_RAW, PERF_SAMPLE_REGS_INTR, perf_event_mmap_page,
};
use vmm_sys_util::tempfile::TempFile;

use super::event::interpret;
use super::filter::admit;
use super::ibs::Errata;
use super::{HostSampler, Replay};
use crate::guest::{Access, Vcpu};
use crate::sample::Ring;
use crate::sampling::perf::file::PerfData;
use crate::sampling::perf::record::{GENERAL_REGISTERS, HostSample};
use crate::spec::x86::PAGE_SIZE;
use crate::sys::RingBuffer;
use crate::sys::record::Record;
use crate::testing::input::Input;
use crate::testing::machine::{USER_CODE, machine, pointer};
use crate::testing::perf_data;
use crate::testing::spy::Spy;
use crate::testing::vcpu::FakeVcpu;

/// Nothing writes to it, so one serves every input.
static GUEST: LazyLock<FakeVcpu> = LazyLock::new(|| {
    let vcpu = machine();
    // ret; jmp rax; 1: call rax; jnz 1b
    vcpu.poke(USER_CODE, &[0xc3, 0xff, 0xe0, 0xff, 0xd0, 0x75, 0xfc]);
    vcpu
});

/// Any word, but most likely an address in the guest's code.
fn word(input: &mut Input) -> u64 {
    match input.below(4) {
        0 | 1 => USER_CODE + input.below(8),
        2 => pointer(input),
        _ => input.number(),
    }
}

/// Well-framed records. Their counts fit the fields that [`file`] starts from.
fn records(input: &mut Input) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..=input.below(3) {
        let (raw, branches) = (input.below(10), input.below(5));
        let capabilities = input.number() << 32;
        // The ID, the raw data, the branches and the registers each lead some arbitrary words.
        let parts = [
            (1, 4),
            (capabilities | (4 + 8 * raw), raw),
            (branches, 3 * branches + 2),
            (2, input.below(20)),
        ];
        let mut words = Vec::new();
        for (first, len) in parts {
            words.push(first);
            words.extend((0..len).map(|_| word(input)));
        }
        words.resize(words.len() + input.choose(&[64, 64, 64, 0]), 0);
        let kind = input.one_in(8).then(|| input.byte().into());
        let misc = input.below(8) as u16 | u16::from(input.bool()) << 14;
        let kind = kind.unwrap_or(PERF_RECORD_SAMPLE);
        bytes.extend(perf_data::record(kind, misc, &words));
    }
    bytes
}

/// A file of events with any fields, which may be damaged.
fn file(input: &mut Input) -> Vec<u8> {
    let fields = perf_data::SAMPLE_TYPE | u64::from(PERF_SAMPLE_RAW | PERF_SAMPLE_REGS_INTR);
    let events = (0..=input.below(2)).map(|_| {
        let mut attr = perf_data::attr(fields);
        attr[12] = GENERAL_REGISTERS;
        // The fields, the formats of counts and branches, and the two masks of registers.
        while input.one_in(3) {
            attr[input.choose(&[3, 4, 9, 10, 12])] ^= input.number();
        }
        attr
    });
    let mut bytes = perf_data::file(&Vec::from_iter(events), &records(input));
    if input.bool() {
        input.damage(&mut bytes);
    }
    bytes
}

/// Checks that whatever a guest may get of `host` names only memory that its ring 3 reaches.
fn check_privacy(host: &HostSample, vcpu: &FakeVcpu, errata: Errata) {
    for sampler in HostSampler::ALL {
        let sample = interpret(sampler, host.clone(), errata);
        let Some(sample) = sample.and_then(|s| admit(s, &Spy::new(vcpu, Vec::new()))) else {
            continue;
        };
        let stack = sample.branches.iter().flat_map(|s| s.youngest_first());
        let branches = stack.chain(&sample.branch).flat_map(|b| [b.from, b.to]);
        let data = sample.memory.and_then(|access| access.address);
        for address in branches
            .chain([sample.ip])
            .chain(data)
            .chain(sample.next_ip)
        {
            let walk = vcpu.linear().translate(address, Access::Read, Ring::User);
            assert!(walk.is_ok(), "{address:#x} in {sample:x?}");
        }
    }
}

/// Reads any bytes, or a file made from them, as a `perf.data` file. Returns its samples.
pub fn recording(data: &[u8]) -> u64 {
    let bytes = match data {
        [128..=255, choices @ ..] => file(&mut Input(choices)),
        _ => data.to_vec(),
    };
    let Ok(replay) = Replay::parse(bytes.clone()) else {
        return 0;
    };
    // Each has at least a header and an address.
    assert!((1..=bytes.len() / 16).contains(&replay.samples));

    let (file, mut places) = (PerfData::parse(bytes).unwrap(), Vec::new());
    let scanned = file.scan(|place, host| {
        assert_eq!(file.sample(place).unwrap().sample, host.sample);
        check_privacy(&host, &GUEST, Errata::of(0x19, host.time as u32 & 0xff));
        places.push(place);
    });
    scanned.unwrap();
    assert!(places.len() == replay.samples && places.is_sorted_by(|a, b| a < b));
    places.len() as u64
}

/// Drains a ring with any contents, head and tail. Returns the records that it held.
pub fn ring(data: &[u8]) -> u64 {
    let mut input = Input(data);
    let tail = input.number();
    let mut unread = records(&mut input);
    input.damage(&mut unread);
    let excess = if input.one_in(8) { input.number() } else { 0 };
    let len = (unread.len() as u64).wrapping_add(excess);
    let head = tail.wrapping_add(len);

    let mut page = unread.clone();
    page.resize(PAGE_SIZE as usize, 0);
    // A ring that claims to hold more than it can has nothing to give.
    let mut rest = page.get(..len as usize).unwrap_or_default().to_vec();
    page.rotate_right((tail % PAGE_SIZE) as usize);
    let file = TempFile::new().unwrap().into_file();
    let [head_at, tail_at] = [
        offset_of!(perf_event_mmap_page, data_head) as u64,
        offset_of!(perf_event_mmap_page, data_tail) as u64,
    ];
    file.write_all_at(&head.to_le_bytes(), head_at).unwrap();
    file.write_all_at(&tail.to_le_bytes(), tail_at).unwrap();
    file.write_all_at(&page, PAGE_SIZE).unwrap();

    let (mut ring, mut count) = (RingBuffer::map(&file, 1).unwrap(), 0);
    let well_formed = ring.drain(|record| {
        let expected = Record::parse(&rest).unwrap();
        assert_eq!(
            (record.body, record.lost()),
            (expected.body, expected.lost())
        );
        rest.drain(..usize::from(record.header.size));
        count += 1;
    });
    assert!(Record::parse(&rest).is_none());
    assert_eq!(well_formed, rest.is_empty() && len <= PAGE_SIZE);
    assert!(ring.drain(|_| panic!("a record came twice")));
    count
}
