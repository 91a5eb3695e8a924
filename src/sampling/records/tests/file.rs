// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reading and replaying files.

use std::path::Path;

use vmm_sys_util::tempfile::TempFile;

use super::*;
use crate::sample::BranchKind;
use crate::sampling::perf::file::PerfData;

fn file_of(samples: &[Vec<u8>]) -> Vec<u8> {
    perf_data::file(
        &[perf_data::attr(perf_data::SAMPLE_TYPE)],
        &samples.concat(),
    )
}

/// Takes the addresses of all that is left for `overflow`.
fn exhaust(replay: &mut Replay, overflow: Overflow) -> Vec<u64> {
    std::iter::from_fn(|| Some(replay.next(&overflow)?.ip)).collect()
}

fn mixed() -> Replay {
    let sample = |time, ip, source| perf_data::sample(time, ip, [0x10, 9, source], &[]);
    let samples = [
        sample(50, 5, LOAD),
        sample(10, KERNEL + 1, LOAD),
        sample(30, 3, STORE),
        sample(20, 2, LOAD),
        sample(40, 4, 0x1e_0508_0021),
        sample(20, KERNEL + 2, LOAD),
    ];
    Replay::parse(file_of(&samples)).unwrap()
}

#[test]
fn samples_go_in_time_order_to_their_own_kind_of_event() {
    let mut replay = mixed();
    let mut take = |kind| exhaust(&mut replay, precise(kind));
    assert_eq!(take(EventKind::LoadLatencyAux), [0; 0]);
    assert_eq!(take(EventKind::Cycles), [4]);
    assert_eq!(take(EventKind::StoreSampling), [3]);
    assert_eq!(take(EventKind::LoadLatency), [KERNEL + 1, 2, KERNEL + 2, 5]);
    assert_eq!(take(EventKind::Loads), [0; 0]);
    let ibs = precise(EventKind::IbsOp {
        counts_cycles: true,
    });
    let all = [KERNEL + 1, 2, KERNEL + 2, 3, 4, 5];
    assert_eq!(exhaust(&mut mixed(), ibs), all);
}

#[test]
fn vcpus_share_a_recording_and_an_event_gets_only_its_rings() {
    let (mut first, mut loads) = (mixed(), precise(EventKind::Loads));
    let mut second = first.clone();
    loads.program.rings = Rings::USER;
    assert_eq!(exhaust(&mut first, loads), [2, 5]);
    loads.program.rings = Rings::ALL;
    assert_eq!(exhaust(&mut second, loads), [KERNEL + 1, KERNEL + 2]);
}

#[test]
fn features_follow_the_file() {
    assert_eq!(
        Vec::from_iter(mixed().fields.features().iter()),
        [Feature::MemoryLevels]
    );
    let predicted = perf_data::sample(1, 1, [0; 3], &[[1, 2, 0b10]]);
    let replay = Replay::parse(file_of(&[predicted])).unwrap();
    assert_eq!(
        Vec::from_iter(replay.fields.features().iter()),
        [Feature::LbrMispredict]
    );
}

/// Two events. The second has every field, and one sample in which the skipped ones are all ones.
fn every_field() -> Vec<u8> {
    const X: u64 = u64::MAX;
    let mut attr = perf_data::attr(0x1ff_ffff & !(1 << 14));
    // A group with both times, IDs and losses; a hardware index and counters; the registers.
    (attr[4], attr[9]) = (0x1f, 8 | 1 << 17 | 1 << 19);
    (attr[10], attr[12]) = (0b11, 0xffff_ffff_00ff_03ff);
    let words = [
        &[2, 0x1234, X, 77, 0x5678, X, X, X, X][..],
        &[2, X, X, X, X, X, X, X, X],
        &[3, X, X, X],
        &[12, X],
        // A mispredicted return of 5 cycles, an empty entry, and a branch on the wrong path.
        &[3, X, 7, 8, 1 | 5 << 4 | 6 << 20, 0, 0, 2, 1, 2, 1 << 24],
        &[X, X, X],
        &[2, X, X],
        &[16, X, X, 16],
        &[30 << 32 | 200, LOAD, X, 2],
        &Vec::from_iter(100..150),
        &[X, X, X, X, 0],
    ];
    let records = [
        perf_data::record(71, 0, &[8]),
        vec![0xff; 8],
        perf_data::record(9, 5, &words.concat()),
    ];
    perf_data::file(&[perf_data::attr(1 << 16), attr], &records.concat())
}

#[test]
fn every_field_is_found_among_all_others() {
    let mut samples = Vec::new();
    let file = PerfData::parse(every_field()).unwrap();
    let keep = |_, host: crate::sampling::perf::record::HostSample| {
        assert_eq!((host.time, host.register_ip), (77, Some(108)));
        samples.push(host.sample);
    };
    file.scan(keep).unwrap();
    let [sample] = &samples[..] else { panic!() };
    let (access, registers) = (sample.memory.unwrap(), sample.registers.unwrap());
    assert_eq!((sample.ip, access.address), (0x1234, Some(0x5678)));
    assert_eq!((access.op, access.level), (MemoryOp::Load, Some(Level::L1)));
    assert_eq!(access.cache_latency, Some(200));
    assert_eq!(access.instruction_latency, Some(30));
    let general = [100, 102, 103, 101, 107, 106, 104, 105, 110];
    assert_eq!(registers.general[..9], general);
    assert_eq!((registers.general[15], registers.rflags), (117, 109));
    assert_eq!(sample.xmm.unwrap()[15], 149 << 64 | 148);
    let [branch] = sample.branches.as_ref().unwrap().youngest_first() else {
        panic!()
    };
    assert_eq!((branch.from, branch.to, branch.cycles), (7, 8, Some(5)));
    assert_eq!(branch.kind, Some(BranchKind::Return));
    assert_eq!(branch.mispredicted, Some(true));
}

#[track_caller]
fn assert_refused(bytes: Vec<u8>, cause: &str) {
    let message = Replay::parse(bytes).unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let whole = every_field();
    for len in 1..whole.len() {
        assert_refused(whole[..len].to_vec(), "truncated");
    }
}

#[test]
fn a_foreign_file_is_named_for_what_it_is() {
    let patched = |offset: usize, word: u64| {
        let mut file = every_field();
        file[offset..offset + 8].copy_from_slice(&word.to_le_bytes());
        file
    };
    assert_refused(Vec::new(), "empty");
    assert_refused(b"# Samples: 14\n".to_vec(), "not a perf.data");
    assert_refused(b"\x1f\x8b\x08\0\0\0\0\0".to_vec(), "unpack");
    assert_refused(patched(0, u64::from_be_bytes(*b"PERFILE2")), "big-endian");
    assert_refused(patched(8, 16), "pipe mode");
    assert_refused(patched(16, 0), "corrupt");
    assert_refused(patched(48, 0), "unfinished");
    assert_refused(patched(72, 1 << 24), "directory");
    assert_refused(patched(72, 1 << 27), "compressed");
    assert_refused(patched(72, 1 << 6), "truncated");
    let mut arm = patched(72, 1 << 6);
    arm.extend([arm.len() as u64 + 16, 12].map(u64::to_le_bytes).concat());
    arm.extend(b"\x08\0\0\0aarch64\0");
    assert_refused(arm, "not x86");
    assert_refused(file_of(&[perf_data::record(3, 0, &[1])]), "no sample");
    assert_refused(file_of(&[perf_data::record(9, 2, &[1])]), "shorter");
    assert_refused(file_of(&[vec![0; 8]]), "impossible size");
}

#[test]
fn what_is_no_small_file_is_refused_unread() {
    let refusal = |path: &Path| Replay::open(path).unwrap_err().to_string();
    assert!(refusal(Path::new("/")).contains("directory"));
    assert!(refusal(Path::new("/dev/zero")).contains("not a regular file"));
    let huge = TempFile::new().unwrap();
    huge.as_file().set_len((256 << 20) + 1).unwrap();
    assert!(refusal(huge.as_path()).contains("256 MiB"));
}

#[cfg(feature = "host-records")]
#[test]
fn a_damaged_file_is_refused_or_read() {
    let mut rng = fastrand::Rng::with_seed(4);
    let mut outcomes = [0; 2];
    for _ in 0..20_000 {
        let mut file = every_field();
        for _ in 0..rng.usize(1..4) {
            let words = file.as_chunks_mut().0;
            let word = &mut words[rng.usize(..words.len())];
            let flipped = u64::from_le_bytes(*word) ^ 1 << rng.u32(..64);
            let choices = [flipped, rng.u64(..), rng.u64(..900), !rng.u64(..9)];
            *word = choices[rng.usize(..4)].to_le_bytes();
        }
        outcomes[usize::from(fuzz::recording(&file) > 0)] += 1;
    }
    assert!(outcomes.iter().all(|count| *count > 2000), "{outcomes:?}");
}

#[test]
fn a_branch_without_a_type_gets_one_only_where_linux_needs_and_takes_it() {
    let file = file_of(&[perf_data::sample(1, 0x1000, [0; 3], &[[0x10, 0x20, 2]])]);
    for (model, rings, kind, logged) in [
        (Model::Srf, Rings::USER, Some(BranchKind::Conditional), 1),
        (Model::Icx, Rings::ALL, None, 0),
        (Model::Icx, Rings::USER, None, 1),
    ] {
        let warnings = Warnings::default();
        let mut replaying = Replaying::new(Replay::parse(file.clone()).unwrap(), warnings.clone());
        let mut overflow = precise(EventKind::Cycles);
        overflow.request.branches = Some(BranchFilter {
            rings,
            ..USER_BRANCHES
        });
        let mut next = || ask(&mut replaying, model, &overflow, Stop::Kick, Instant::now());
        let Answer::Sample(sample) = next() else {
            panic!("no sample");
        };
        let branch = sample.branches.unwrap().youngest_first()[0];
        assert_eq!(
            (branch.from, branch.kind, warnings.count()),
            (0x10, kind, logged)
        );
        assert!(matches!(next(), Answer::Nothing));
        assert_eq!(replaying.take_stats().records, 1);
    }
}
