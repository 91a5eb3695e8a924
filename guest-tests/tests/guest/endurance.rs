// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Eight vCPUs profile for ten minutes, and the VMM's resources stay flat.

use std::time::Duration;

use vm_pmu_guest_tests::{Run, read_text, workload};

/// Runs in the guest, with the path of `hot`. Each profile opens and closes its events.
const GUEST: &str = r#"
    for cpu in 0 1 2 3 4 5 6 7; do taskset -c $cpu nice -n 19 "$1" 1000000000 & done
    end=$(($(date +%s) + 600))
    while [ "$(date +%s)" -lt $end ]; do
        for options in '-e cycles:pp -b -F 100' '-e cycles -c 1'; do
            perf record -BNq --no-bpf-event -o /tmp/perf.data -a $options sleep 20
            echo profiled
        done
    done
    dmesg >kernel.log
"#;

/// Runs in the emulated host. After each profile it notes the VMM's descriptors, timers, lines of
/// log, and KiB of writable memory other than the guest's. Resident memory would not do, as it
/// rises while the tracers first touch their buffers.
const HOST: &str = r#"
    mkfifo profiles
    vm-pmu run --isolated --cpus 8 --out . --stats stats.json --copy "$2" -- sh -ec "$1" sh "$2" >profiles 2>log &
    vmm=/proc/$!
    while read -r _; do
        kib=$(awk '/^[0-9a-f]+-/ { rw = $2 == "rw-p" } /^Size/ && rw && $2 < 200000 { sum += $2 } END { print sum }' $vmm/smaps)
        echo $(ls $vmm/fd | wc -l) $(grep -c ^ID $vmm/timers) $(wc -l <log) $kib
    done <profiles
    wait $!
"#;

#[test]
#[ignore = "long"]
fn eight_vcpus_profile_for_ten_minutes() {
    let hot = workload("hot");
    let mut run = Run::new("endurance");
    run.args(["emulate", "--cpus", "2", "--out", "out", "--copy"])
        .args([&hot])
        .args(["--", "sh", "-c", HOST, "sh", GUEST])
        .args([&hot])
        .timeout(Duration::from_secs(1800));
    let text = run.output().success().stdout_text();
    let numbers = |line: &str| Vec::from_iter(line.split(' ').map(|word| word.parse::<u64>().ok()));
    // The VMM may have ended before the last note.
    let mut notes = Vec::from_iter(text.lines().map(numbers));
    notes.pop();
    assert!(notes.len() >= 3, "{text}");
    // Both kinds of profile have run by then.
    let settled = &notes[1];
    for note in &notes[2..] {
        assert_eq!(note[..2], settled[..2], "{text}");
        assert!(note[2].unwrap() < 32, "{text}");
        assert!(note[3].unwrap() < settled[3].unwrap() + 1024, "{text}");
    }
    let log = read_text(run.dir().join("out/kernel.log"));
    assert!(!log.contains("Call Trace"), "{log}");
}
