// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! PAPI's presets, on the loop in `presets.c`.

use vm_pmu_guest_tests::workload_source;

use super::{Folder, documented};

const ROUNDS: u64 = 10_000;
/// The presets that `exact` measures, and their events in one round.
const KNOWN: [(&str, u64); 11] = [
    ("PAPI_TOT_INS", 12),
    ("PAPI_TOT_CYC", 12),
    ("PAPI_REF_CYC", 12),
    ("PAPI_LD_INS", 4),
    ("PAPI_SR_INS", 2),
    ("PAPI_LST_INS", 6),
    ("PAPI_BR_INS", 6),
    ("PAPI_BR_UCN", 3),
    ("PAPI_BR_CN", 3),
    ("PAPI_BR_TKN", 1),
    ("PAPI_BR_NTK", 2),
];

fn assert_known_counts(name: &'static str, model: &str) {
    let (folder, [commands]) = (Folder::new(name), documented("PAPI"));
    folder.add(&workload_source("presets"));
    let presets = KNOWN.map(|(preset, _)| preset).join(" ");
    let commands = commands.replace("--model icx", &format!("--model {model}"));
    let output = folder.run("all", &format!("export INPUT='{presets}'\n{commands}"));
    let text = output.success().stdout_text();

    for (preset, events) in KNOWN {
        let lines = text
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()));
        let lines = Vec::from_iter(lines.filter(|words| words.first() == Some(&preset)));
        let [_listed, counted] = &lines[..] else {
            panic!("{preset} is not both listed and counted: {text}");
        };
        let numbers = counted[1..].iter().map(|word| word.parse().unwrap());
        let [by_rdpmc, its_reads, by_read, reads]: [u64; 4] =
            Vec::from_iter(numbers).try_into().unwrap();
        assert_eq!([by_rdpmc, by_read], [events * ROUNDS; 2], "{preset}");
        assert!(its_reads == 0 && reads != 0, "{counted:?}");
    }
}

#[test]
fn presets_give_the_known_counts_by_rdpmc_and_by_read() {
    assert_known_counts("papi-icx", "icx");
}
