// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! perf's own tests, against the results that the page lists.

use vm_pmu_guest_tests::{repository, vm_pmu_path};

use super::{Folder, documented, section};

const HEADING: &str = "perf's own tests";

/// The results in a log of `perf test`, for the cases whose names contain `name`.
fn results<'a>(log: &'a str, name: &str) -> Vec<&'a str> {
    let lines = log.lines().filter_map(|line| line.rsplit_once(" : "));
    let results = lines.filter(|(case, _)| case.contains(name));
    let words = results.filter_map(|(_, result)| result.split_whitespace().next());
    words.filter(|word| *word != "Running").collect()
}

#[test]
fn perf_reads_counters_in_user_space() {
    let [command, _] = documented(HEADING);
    let output = Folder::new("perf-test").run("quick", &command);
    let log = output.success().stderr_text();
    assert_eq!(results(&log, "counter reading"), ["Ok", "Ok"], "{log}");
}

/// Runs the cases of the page's table.
fn assert_listed_results(name: &'static str, suite: &str, versions: &[&str]) {
    let (folder, [_, command], text) = (Folder::new(name), documented(HEADING), section(HEADING));
    let rows = text.lines().filter_map(|line| line.strip_prefix("| `"));
    let rows =
        rows.map(|row| Vec::from_iter(row.split('|').map(|cell| cell.trim_matches([' ', '`']))));
    let rows = Vec::from_iter(rows.filter(|row| versions.contains(&row[1])));
    let cases = Vec::from_iter(rows.iter().map(|row| row[0])).join("\n");
    assert!(rows.len() >= 10, "{text}");

    for (source, column) in [("clock", 2), ("exact", 3)] {
        let script = format!(
            "export CASES='{cases}' VM_PMU_DEBIAN={suite} VM_PMU_BIN='{}'\ncd '{}'\n{}",
            vm_pmu_path().display(),
            repository().display(),
            command.replace("exact", source),
        );
        let log = folder.run(source, &script).success().stdout_text();
        for row in &rows {
            let mut results = results(&log, row[0]);
            results.dedup();
            assert_eq!(results, [row[column]], "{} under {source}: {log}", row[0]);
        }
    }
}

#[test]
#[ignore = "long"]
fn perf_6_12_gives_the_listed_results() {
    assert_listed_results("perf-test-6.12", "bookworm-backports", &["Both", "6.12"]);
}

#[test]
#[ignore = "long"]
fn perf_7_3_gives_the_listed_results() {
    assert_listed_results("perf-test-7.3", "trixie-backports", &["Both", "7.3"]);
}
