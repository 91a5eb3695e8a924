// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A profile from the clock, as input to BOLT.

use vm_pmu_guest_tests::workload_source;

use super::{Folder, documented, number_after};

#[test]
#[ignore = "long"]
fn bolt_takes_the_profile_and_builds_a_working_program() {
    let (folder, [commands]) = (Folder::new("bolt"), documented("BOLT"));
    folder.add(&workload_source("words"));
    let output = folder.run("all", &format!("export INPUT=100\n{commands}"));
    let log = output.success().stdout_text() + &output.stderr_text();

    let entries = number_after(&log, " samples and ");
    assert!(entries >= 1000.0, "{log}");
    let mismatches = number_after(&log, "traces mismatching disassembled function contents: ");
    assert!(mismatches < entries / 100.0, "{log}");
    assert!(
        log.contains("basic block reordering modified layout of"),
        "{log}"
    );
    assert_eq!(folder.shell("./prog 3"), folder.shell("./prog.bolt 3"));
}
