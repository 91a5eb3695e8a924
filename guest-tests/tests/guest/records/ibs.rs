// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Every data source of IBS, from a scripted ring to the guest kernel's own decoder.

use vm_pmu_guest_tests::{Plan, Program, ScriptedHost, Suite};

use super::script::*;
use super::{LINES, assert_nothing_of_the_host, by_line};

// OP_DATA2
const REMOTE: u64 = 1 << 4;
const OWNED: u64 = 1 << 5;
// OP_DATA3. A miss takes 150 cycles.
const L1_MISS: u64 = LOAD | 1 << 7 | 150 << 32;
const L2_MISS: u64 = L1_MISS | 1 << 20;
const UNCACHED: u64 = LOAD | 1 << 14;
const JOINED: u64 = 1 << 16;

const NEAR_CACHE: &str = "Remote core, same node Any cache hit|SNP N/A";
const FAR_CACHE: &str = "Remote node, same socket Any cache hit|SNP N/A";
const FAR_RAM: &str = "Remote node, same socket RAM hit|SNP N/A";

/// The capabilities, OP_DATA2 and OP_DATA3, and what perf is to say on `zen4` and on `spr`.
#[rustfmt::skip]
const ROWS: &[(u64, [u64; 2], &str, &str)] = &[
    (ZEN4, [0, LOAD], "L1 hit|SNP N/A|TLB L1 hit|LCK N/A", "L1 hit|SNP None|TLB L1 or L2 hit|LCK No"),
    (ZEN4, [0, LOAD | 1 << 2], "L1 hit|SNP N/A|TLB L2 hit", "L1 hit|SNP None|TLB L1 or L2 hit"),
    (ZEN4, [0, LOAD | 3 << 2 | 1 << 15], "L1 hit|SNP N/A|TLB L2 miss|LCK Yes", "L1 hit|SNP None|TLB L2 miss|LCK Yes"),
    (ZEN4, [0, L1_MISS], "L2 hit|SNP N/A", "L2 hit|SNP None"),
    (ZEN4, [0, L2_MISS | JOINED], "LFB/MAB hit|SNP N/A", "LFB/MAB hit|SNP None"),
    (ZEN4, [0, L2_MISS], "N/A|SNP N/A", "L3 miss|SNP N/A"),
    (ZEN4, [3, UNCACHED], "Uncached hit|SNP N/A", "Uncached hit|SNP None"),
    (ZEN4, [7, UNCACHED | L2_MISS], "I/O hit|SNP N/A", "I/O hit|SNP None"),
    (ZEN4, [1 | OWNED, L2_MISS], "L3 hit|SNP N/A", "L3 hit|SNP None"),
    (ZEN4, [1, L2_MISS], "L3 hit|SNP HitM", "L3 hit|SNP HitM"),
    (ZEN4, [2 | OWNED, L2_MISS], NEAR_CACHE, "L3 hit|SNP Hit|"),
    (ZEN4, [2, L2_MISS], "Remote core, same node Any cache hit|SNP HitM", "L3 hit|SNP HitM"),
    (ZEN4, [3, L2_MISS], "RAM hit|SNP N/A", "RAM hit"),
    (ZEN4, [3, L2_MISS | JOINED], "RAM hit|SNP N/A", "RAM hit"),
    (ZEN4, [3 | REMOTE, L2_MISS], FAR_RAM, "Remote RAM hit"),
    (ZEN4, [4, L2_MISS], "N/A|SNP N/A", "L3 miss"),
    (ZEN4, [5 | OWNED, L2_MISS], FAR_CACHE, "Remote Any cache hit|SNP Fwd"),
    (ZEN4, [5, L2_MISS], "Remote node, same socket Any cache hit|SNP HitM", "Remote Any cache hit|SNP HitM"),
    (ZEN4, [6, L2_MISS], "PMEM", "PMEM hit"),
    (ZEN4, [6 | REMOTE, L2_MISS], "Remote node, same socket PMEM", "Remote PMEM hit"),
    (ZEN4, [7, L2_MISS], "I/O hit", "I/O hit"),
    (ZEN4, [1 << 6, L2_MISS], "CXL", "PMEM hit"),
    (ZEN4, [1 << 6 | REMOTE, L2_MISS], "Remote node, same socket CXL", "Remote PMEM hit"),
    (OLDER, [2 | OWNED, L2_MISS], "L3 hit|SNP N/A", "L3 hit|SNP Hit|"),
    (OLDER, [2, L2_MISS], "L3 hit|SNP HitM", "L3 hit|SNP HitM"),
    (OLDER, [3, L2_MISS], "RAM hit|SNP N/A", "RAM hit"),
    (OLDER, [3 | REMOTE, L2_MISS], FAR_RAM, "Remote RAM hit"),
    (OLDER, [4, L2_MISS], FAR_CACHE, "Remote Any cache hit|SNP Fwd"),
    (OLDER, [7, L2_MISS], "I/O hit", "I/O hit"),
    (OLDER, [5 | 1 << 6, L2_MISS], "N/A|SNP N/A", "L3 miss"),
];

/// Row N loads from line N. Around it come a loss and records of the host's own.
fn on_ibs(plan: Plan, model: &str, perf: &str) -> Plan {
    let ip = Program::workload("loads").symbol("load");
    let mut script = right_ibs();
    for (address, &(caps, data, ..)) in (LINES..).step_by(64).zip(ROWS) {
        let records = [
            "lost=3".into(),
            ibs(GUEST, caps, ip, address, data),
            ibs(HOST, caps, HOST_USER, HOST_USER, data),
            ibs(GUEST, caps, HOST_KERNEL, address, data),
            ibs(GUEST, caps, HOST_USER, address, data),
            ibs(GUEST, caps, ip, HOST_KERNEL, data),
            ibs(GUEST, caps, ip, HOST_USER, data),
        ];
        script += &format!("ibs {}\n", records.join(";"));
    }
    let amd = ScriptedHost {
        cpu: [2, 0x19, 0x11],
        ..ScriptedHost::default()
    };
    plan.host(host(amd, &script))
        .options(["--model", model])
        .workloads(["loads", "measure"])
        .case(
            "record",
            format!("SAMPLES=120 perf {perf} -c 2000000 measure run loads"),
        )
}

static ZEN4_GUEST: Suite = Suite::new("records-ibs-zen4", |plan| {
    on_ibs(plan, "zen4", "mem record --phys-data")
});
static SPR_GUEST: Suite = Suite::new("records-ibs-spr", |plan| {
    on_ibs(plan, "spr", "mem -t load record")
});

fn assert_rows(suite: &Suite, texts: impl Iterator<Item = &'static str>) {
    let case = suite.passed("record");
    let ip = Program::workload("loads").symbol("load");
    let lines = by_line(&case.recording(), "data_src,weight,ip");
    for (line, (text, (_, [_, data3], ..))) in (0..).zip(texts.zip(ROWS)) {
        let seen = lines.get(&line).unwrap_or_else(|| panic!("no row {line}"));
        let timed = data3 & L1_MISS == L1_MISS && data3 & UNCACHED != UNCACHED;
        let end = format!(" {} {ip:x}", if timed { 150 } else { 0 });
        for seen in seen {
            let right = seen.contains(&format!("|OP LOAD|LVL {text}")) && seen.ends_with(&end);
            assert!(right, "row {line} is not {text}{end}: {seen}");
        }
    }
    assert_nothing_of_the_host(&case);
    let used = suite.total("records");
    assert!(
        suite.total("records_withheld") >= 5 * used,
        "{}",
        suite.stats()
    );
    assert!(suite.total("records_lost") >= 3 * used, "{}", suite.stats());
}

#[test]
#[ignore = "long"]
fn a_zen4_guest_reads_each_row_as_amds_table_says() {
    assert_rows(&ZEN4_GUEST, ROWS.iter().map(|row| row.2));
}

#[test]
#[ignore = "long"]
fn an_intel_guest_reads_each_row_as_the_nearest_pebs_code() {
    assert_rows(&SPR_GUEST, ROWS.iter().map(|row| row.3));
}
