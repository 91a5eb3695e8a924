// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--replay`: perf reads in the guest's recording what it reads in the file.

#[path = "../../../src/testing/perf_data.rs"]
mod writer;

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use vm_pmu_guest_tests::{Plan, Recording, Run, Suite, is_kernel, repository, scratch};

const LOADS: &str = "skylake-load-latency.data";
const INTEL_BRANCHES: &str = "skylake-pebs-lbr.data";
const AMD_BRANCHES: &str = "amd-lbr.data";

/// Outlasts any of the files, even where each sample takes long.
const BUSY: &str = "-c 10000000 hot 8";
const BOTH_BUSY: &str = "-c 10000000 sh -c 'taskset 1 hot 4 & taskset 2 hot 4; wait'";

/// What Linux makes of each of Ice Lake's 16 data sources, with a hit in the TLB.
#[rustfmt::skip]
const SOURCES: [u64; 16] = [
    0x106_6808_0082, 0x102_6810_0142, 0x118_6810_0242, 0x104_6810_0442,
    0x106_6810_0842, 0x106_6840_0842, 0x106_6820_0842, 0x106_6880_0842,
    0x11c_6820_0042, 0x13c_6820_0042, 0x11a_6820_1042, 0x13a_6810_0042,
    0x176_6800_0042, 0x136_6880_0042, 0x11e_6812_0042, 0x11e_6814_0042,
];
const LOCKED: u64 = 1 << 25;
/// Turns a hit in the TLB into a miss.
const TLB_MISS: u64 = 0x3800_0000;
/// A store that hit the L1 cache, and one that missed.
const STORES: [u64; 2] = [0x1e_0508_0144, 0x1e_0508_0184];

/// Loads, stores and samples with branches, of both rings, and not in time order.
static WRITTEN: LazyLock<PathBuf> = LazyLock::new(|| {
    let ip = |n: u64| [0x40_0000, 0xffff_ffff_8100_0000][n as usize % 2] + 16 * n;
    let time = |n: u64| 1_000_000 * (1 + n * 7 % 29);
    let mut records = Vec::new();
    for (n, source) in (0..).zip(SOURCES) {
        let source = source ^ [0, LOCKED, TLB_MISS][n as usize % 3];
        let access = [0x7000_0000 + 8 * n, 40 + n, source];
        records.extend(writer::sample(time(n), ip(n), access, &[]));
    }
    for (n, source) in (16..).zip(STORES) {
        records.extend(writer::sample(time(n), ip(n), [8 * n, 0, source], &[]));
    }
    for n in 18..24 {
        let branch = |age| {
            [
                ip(n) + age,
                ip(n) + 99 * age,
                (1 + age % 2) | (n + age) << 4,
            ]
        };
        let stack = Vec::from_iter((1..=n + 9).map(branch));
        records.extend(writer::sample(time(n), ip(n), [0; 3], &stack));
    }
    let path = scratch("replay-file").join("a recording.data");
    let file = writer::file(&[writer::attr(writer::SAMPLE_TYPE)], &records);
    fs::write(&path, file).unwrap();
    path
});

fn real(name: &str) -> PathBuf {
    repository().join("../shared/data/recordings").join(name)
}

fn replay(plan: Plan, model: &str, file: PathBuf, perf: &str, load: &str) -> Plan {
    plan.options(["--model", model, "--replay"])
        .options([file])
        .workloads(["hot"])
        .case("record", format!("perf {perf} {load}"))
}

static OF_WRITTEN: Suite = Suite::new("replay-written", |plan| {
    let branches = format!("perf record -e cycles:pp -b {BOTH_BUSY}");
    replay(plan, "icx", WRITTEN.clone(), "mem record", BOTH_BUSY)
        .options(["--cpus", "2"])
        .case("branches", branches)
});
/// The file has no branch types, and none of its addresses is in the guest's code.
static OF_WRITTEN_BY_DEFAULT: Suite = Suite::new("replay-untyped", |plan| {
    plan.options(["--replay"])
        .options([&*WRITTEN])
        .workloads(["hot"])
        .case("record", format!("perf record -BN -e cycles:upp -b {BUSY}"))
});
static OF_LOADS: Suite = Suite::new("replay-loads", |plan| {
    replay(plan, "icx", real(LOADS), "mem record", BUSY)
});
static OF_LOADS_ON_AMD: Suite = Suite::new("replay-loads-zen4", |plan| {
    replay(plan, "zen4", real(LOADS), "mem record", BUSY)
});
static OF_INTEL_BRANCHES: Suite = Suite::new("replay-pebs-lbr", |plan| {
    replay(
        plan,
        "icx",
        real(INTEL_BRANCHES),
        "record -e cycles:pp -b",
        BUSY,
    )
});
static OF_AMD_BRANCHES: Suite = Suite::new("replay-amd-lbr", |plan| {
    replay(plan, "icx", real(AMD_BRANCHES), "record -e cycles -b", BUSY)
});

/// A real recording and the guest's.
fn both(name: &str, suite: &Suite) -> (Recording, Recording) {
    assert!(real(name).exists(), "there is no {}", real(name).display());
    (
        Recording::new(real(name)),
        suite.passed("record").recording(),
    )
}

/// One line for each sample, without the padding, which depends on the earlier lines.
fn accesses(recording: &Recording) -> Vec<String> {
    let squeeze = |line: &String| Vec::from_iter(line.split_whitespace()).join(" ");
    let lines = recording.fields("ip,addr,data_src,weight");
    lines.iter().map(squeeze).collect()
}

/// The stacks that are not empty, without their empty entries.
fn stacks(recording: &Recording) -> Vec<Vec<(u64, u64, char, u16)>> {
    let stacks = recording.branch_stacks().into_iter().map(|stack| {
        let branches = stack.iter().filter(|branch| branch.from != 0);
        Vec::from_iter(branches.map(|b| (b.from, b.to, b.prediction, b.cycles)))
    });
    stacks.filter(|stack| !stack.is_empty()).collect()
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

// Large PEBS is stamped when it is read, so the order across vCPUs is not the guest's to see.
#[test]
fn two_vcpus_get_each_load_and_store_once() {
    let mut expected = accesses(&Recording::new(&*WRITTEN));
    expected.retain(|line| line.contains("OP LOAD") || line.contains("OP STORE"));
    assert_eq!(expected.len(), 18);
    let guest = OF_WRITTEN.passed("record").recording();
    assert_eq!(sorted(accesses(&guest)), sorted(expected));
    for line in guest.fields("event,addr,data_src") {
        assert_eq!(
            line.contains("mem-loads"),
            line.contains("OP LOAD"),
            "{line}"
        );
    }
}

#[test]
fn two_vcpus_get_each_branch_stack_once() {
    let expected = stacks(&Recording::new(&*WRITTEN));
    assert_eq!(expected.len(), 6);
    let guest = OF_WRITTEN.passed("branches").recording();
    assert_eq!(sorted(stacks(&guest)), sorted(expected));
    assert_eq!(OF_WRITTEN.total("records"), 24);
}

#[test]
#[ignore = "long"]
fn branches_without_a_type_reach_a_guest_that_asks_for_ring_3() {
    let mut expected = stacks(&Recording::new(&*WRITTEN));
    expected.retain(|stack| !is_kernel(stack[0].0));
    assert_eq!(expected.len(), 3);
    let guest = OF_WRITTEN_BY_DEFAULT.passed("record").recording();
    assert_eq!(sorted(stacks(&guest)), sorted(expected));
    assert!(OF_WRITTEN_BY_DEFAULT.host_log().contains("no branch types"));
}

#[test]
#[ignore = "needs the real recordings"]
fn skylakes_loads_reach_an_intel_guest_whole_and_in_order() {
    let (file, guest) = both(LOADS, &OF_LOADS);
    assert_eq!(accesses(&guest), accesses(&file));
    assert_eq!(guest.samples().len(), 14);
}

#[test]
#[ignore = "needs the real recordings"]
fn skylakes_loads_reach_an_amd_guest_with_their_addresses() {
    let (file, guest) = both(LOADS, &OF_LOADS_ON_AMD);
    assert_eq!(guest.fields("ip,addr"), file.fields("ip,addr"));
    assert_eq!(guest.samples().len(), 14);
}

#[test]
#[ignore = "needs the real recordings"]
fn skylakes_branches_reach_an_intel_guest() {
    let (file, guest) = both(INTEL_BRANCHES, &OF_INTEL_BRANCHES);
    assert_eq!(stacks(&guest), stacks(&file));
    assert_eq!(guest.fields("ip"), file.fields("ip"));
    assert_eq!(guest.samples().len(), 13);
}

#[test]
#[ignore = "needs the real recordings"]
fn amds_branches_reach_an_intel_guest() {
    let (file, guest) = both(AMD_BRANCHES, &OF_AMD_BRANCHES);
    assert_eq!(stacks(&guest), stacks(&file));
    assert_eq!(stacks(&guest).len(), 8);
}

#[test]
fn a_truncated_file_is_refused_before_the_guest_boots() {
    let mut run = Run::new("replay-truncated");
    let whole = fs::read(&*WRITTEN).unwrap();
    fs::write(run.dir().join("cut.data"), &whole[..whole.len() / 2]).unwrap();
    let output = run.args(["run", "--replay", "cut.data", "--", "echo", "booted"]);
    let output = output.output();
    let message = output.stderr_text();
    assert!(output.status == 125 && output.stdout.is_empty(), "{output}");
    assert!(message.contains("cut.data: it is truncated"), "{output}");
}
