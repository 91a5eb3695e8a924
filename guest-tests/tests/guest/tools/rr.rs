// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! rr, which checks the count of branches and all registers at each event that it replays.

use std::fs;

use vm_pmu_guest_tests::workload_source;

use super::{Folder, documented};

/// Builds `racy`, records it in one guest and replays it in another.
fn record_and_replay(folder: &Folder) {
    let [commands, _] = documented("rr");
    folder.add(&workload_source("racy"));
    folder.shell("gcc -g -O1 -pthread -o prog racy.c");
    let text = folder.run("replay", &commands).success().stdout_text();
    let [recorded, replayed] = Vec::from_iter(text.lines())[..] else {
        panic!("{text}");
    };
    assert!(recorded.starts_with("digest "), "{text}");
    assert_eq!(recorded, replayed);
}

#[test]
fn threads_and_signals_replay_in_another_boot() {
    record_and_replay(&Folder::new("rr"));
}

#[test]
#[ignore = "long"]
fn gdb_runs_backwards_to_a_watchpoint() {
    let (folder, [_, debug]) = (Folder::with_trixie("rr-gdb"), documented("rr"));
    record_and_replay(&folder);
    let text = folder.run("gdb", &debug).success().stdout_text();
    // Backwards, the last signal that the program counts takes its count from 4 to 3.
    let (_, stop) = text
        .split_once("Old value = 4\nNew value = 3\n")
        .expect(&text);
    assert!(
        stop.contains("on_alarm") && stop.contains("signals++"),
        "{text}"
    );
}

/// Each prints something else in each run.
const PIPELINE: &str = "seq 1000 | sort -R | sha256sum";
const PYTHON: &str = "
import os, time
print(hash('salted'), sum(byte * byte for byte in os.urandom(100_000)), time.time_ns())
";

#[test]
#[ignore = "long"]
fn a_pipeline_and_python_replay() {
    let folder = Folder::with_trixie("rr-programs");
    fs::write(folder.dir.join("pipeline.sh"), PIPELINE).unwrap();
    fs::write(folder.dir.join("salted.py"), PYTHON).unwrap();
    let script = "vm-pmu run --model spr --counters exact -- sh -ec '
        rr record -o pipeline sh pipeline.sh >pipeline.recorded
        rr replay -a pipeline >pipeline.replayed
        rr record -o python /usr/bin/python3 -I -S salted.py >python.recorded
        rr replay -a python >python.replayed'";
    folder.run("all", script).success();
    for (name, words) in [("pipeline", 2), ("python", 3)] {
        let [recorded, replayed] =
            ["recorded", "replayed"].map(|run| folder.shell(&format!("cat {name}.{run}")));
        assert_eq!(recorded.split_whitespace().count(), words, "{recorded}");
        assert_eq!(recorded, replayed);
    }
}

#[test]
#[ignore = "long"]
fn a_guest_that_rr_cannot_use_is_explained() {
    let folder = Folder::with_trixie("rr-refused");
    for (step, options) in [
        ("model", "--counters exact"),
        ("source", "--model icx --counters clock"),
    ] {
        let output = folder.run(
            step,
            &format!("vm-pmu run {options} -- rr record -o {step} true"),
        );
        let is_explained = output
            .stderr_text()
            .contains("use --model icx --counters exact");
        assert!(output.status != 0 && is_explained, "{output}");
    }
}
