// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host's memory that the translator takes, as the emulated host's kernel reports it.

use crate::{Run, workload};

/// Takes the program and its argument. After each of its lines, this prints the KiB of the VMM's
/// anonymous memory, without the guest's RAM.
const SCRIPT: &str = r#"
    vm-pmu run --isolated --counters exact --memory 700M --copy "$1" -- \
        sh -c 'echo; perf stat -o /dev/null -e instructions:u "$0" "$1"' "$@" |
    while read -r _; do
        for vmm in $(pidof vm-pmu); do cat "/proc/$vmm/smaps"; done |
            awk '/^Size:/ { size = $2 } /^Anonymous:/ && size != 700 * 1024 { sum += $2 } END { print sum }'
    done
"#;

/// The most MiB that one vCPU has taken while it counted 2 MiB of code, and 20 MiB.
pub fn translator_footprint() -> [f64; 2] {
    let program = workload("sprawl");
    let output = Run::new("footprint")
        .args(["emulate", "--timeout", "580", "--copy"])
        .args([&program])
        .args(["--", "sh", "-c", SCRIPT, "sh"])
        .args([&program])
        .args(["20"])
        .output();
    let text = output.success().stdout_text();
    let sizes = Vec::from_iter(
        text.lines()
            .map(|line| line.parse::<f64>().unwrap() / 1024.0),
    );
    assert_eq!(sizes.len(), 2 + 4 * 20, "{output}");
    [2, 20].map(|mib| sizes[..2 + 4 * mib].iter().copied().fold(0.0, f64::max) - sizes[0])
}
