// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counts of known programs.

use super::*;
use crate::device::Feature;
use crate::testing::stand_in::spin;

#[test]
#[ignore = "needs a PMU"]
fn each_kind_of_event_is_read_right_or_declared() {
    let mut rig = Rig::new();
    let needed = [INSTRUCTIONS, BRANCHES, 0x11c4, 0x20c4, 0x08c4];
    for bits in needed
        .into_iter()
        .chain([0x01c4, 0x10c4, 0x02c4, 0x81d0, 0x82d0])
    {
        rig.count(general(0), bits);
        let (losses, faults) = rig.losses();
        assert_eq!(losses as u64, faults.untranslated, "{bits:#x}");
        assert!(losses == 0 || !needed.contains(&bits), "{bits:#x}");
        // Whatever the host has an encoding for has passed the probe.
        let encoded = rig.host().machine.encode(rig.kinds[0].1, false);
        assert_eq!(encoded.is_some(), losses == 0, "{bits:#x}");
    }
}

/// The `read` system calls of this thread.
fn reads() -> u64 {
    let io = fs::read_to_string("/proc/thread-self/io").unwrap();
    let line = io.lines().find_map(|line| line.strip_prefix("syscr: "));
    line.unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs a PMU"]
fn the_mapped_page_gives_the_count_without_a_system_call() {
    #[inline(never)]
    fn measure(source: &mut Hardware, id: CounterId, rounds: u64) -> u64 {
        source.exited(source.now);
        let before = source.total(id);
        spin(rounds);
        source.exited(source.now);
        source.total(id) - before
    }
    let rig = Rig::new();
    let mut source = Rig::source(rig.host().clone(), Thread::standing_in(0, None));
    let id = general(0);
    for (bits, each) in [(INSTRUCTIONS, 2), (BRANCHES, 1)] {
        let (program, rings) = (program(source.guest, bits), Rings::USER);
        source.configure(id, Some(&Program { rings, ..program }));
        let before = reads();
        // The source's own instructions count too. A context switch makes it read the page again.
        let mut least = |rounds| (0..4).map(|_| measure(&mut source, id, rounds)).min();
        let count = least(50_001).unwrap() - least(1).unwrap();
        let calls = reads() - before;
        println!("{count}");
        assert!(is_right(count, each * 50_000), "{bits:#x}: {count}");
        // Asking takes a few, and each of the 16 readings would take one. So would a hybrid
        // processor's other PMU.
        assert!(calls < 8 || rig.host().machine.is_hybrid(), "{calls}");
    }
}

#[test]
#[ignore = "needs a PMU"]
fn an_emulated_rdpmc_is_an_instruction_and_no_branch() {
    let mut rig = Rig::new();
    rig.fill(1);
    let counts = rig.run(Lap::new(Loop::Rdpmc, 20));
    println!("{counts:?}");
    assert!(is_right(counts[0], 4 * 20) && is_right(counts[1], 20));
}

#[test]
#[ignore = "needs a PMU"]
fn the_probe_offers_just_the_events_that_count() {
    let rig = Rig::new();
    let (host, icx) = (rig.host(), Model::Icx.identity());
    let why_not = |feature| host.why_not(feature, icx, &EventPolicy::default());
    println!("{host:?}");
    let sure = [Feature::Cycles, Feature::Instructions, Feature::Branches];
    assert_eq!(sure.map(why_not), [None; 3]);
    // Under `exact` these open, and stand still.
    let exact = !is_right(1, 0);
    for feature in [
        Feature::BranchMisses,
        Feature::CacheReferences,
        Feature::CacheMisses,
    ] {
        let missed = "the host's counter missed the work of a known guest";
        assert_eq!(why_not(feature), exact.then_some(missed), "{feature}");
    }
    assert!(!exact || why_not(Feature::Topdown).is_some());
}

#[test]
#[ignore = "needs a PMU"]
fn the_events_of_a_real_vcpu_open_and_count_nothing_of_the_vmm() {
    struct NoGuest;
    impl KnownGuest for NoGuest {
        fn run(&mut self, lap: Lap) -> io::Result<Option<u64>> {
            spin(lap.rounds);
            Ok(None)
        }
    }
    let _alone = StandIn::new();
    let missed = Unusable::Cycles("the host's counter missed the work of a known guest");
    assert_eq!(HostPmu::probe(&mut NoGuest).unwrap_err(), missed);
}
