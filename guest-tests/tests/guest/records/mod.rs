// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host's records under a real guest. Only the perf system calls and the rings are scripted.

mod ibs;
mod intel;
mod probe;
mod script;

use std::collections::BTreeMap;

use vm_pmu_guest_tests::{Case, Recording, hex, read};

use self::script::{HOST_KERNEL, HOST_USER};

/// 64 cache lines that the `loads` workload maps and never touches, so only a record can name them.
const LINES: u64 = 0x1000_0000;

/// The samples on each of those lines, as `perf script` prints their address and `fields`.
fn by_line(recording: &Recording, fields: &str) -> BTreeMap<u64, Vec<String>> {
    let mut lines = BTreeMap::<_, Vec<_>>::new();
    for sample in recording.fields(&format!("addr,{fields}")) {
        let words = Vec::from_iter(sample.split_whitespace());
        if let line @ 0..64 = hex(words[0]).wrapping_sub(LINES) / 64 {
            lines.entry(line).or_default().push(words.join(" "));
        }
    }
    lines
}

#[track_caller]
fn assert_nothing_of_the_host(case: &Case) {
    let data = read(case.file("perf.data"));
    for address in [HOST_KERNEL, HOST_USER] {
        let upper = &address.to_le_bytes()[2..];
        assert!(!data.windows(6).any(|bytes| bytes == upper), "{address:#x}");
    }
}
