// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The command on a host without a PMU: its probe, and a VMM without privileges.

use std::path::PathBuf;
use std::sync::LazyLock;

use vm_pmu_guest_tests::{Recording, Run, read_text, workload};

use crate::checks::{ROUNDS_FOR_RANKING, assert_hot_ranking, assert_hot_stacks};

/// Runs in the emulated host, with the workload's path and its arguments.
const UNPRIVILEGED: &str = r#"
    export HOT=$1
    su user -c id >id
    for level in 2 3; do
        echo $level >/proc/sys/kernel/perf_event_paranoid
        su user -c "vm-pmu run --copy \"\$HOT\" --out paranoid-$level -- \
            perf record -e cycles:u -b -c 10000000 \"\$HOT\" $2"
    done
"#;

/// The folder with the results of [`UNPRIVILEGED`].
static RESULTS: LazyLock<PathBuf> = LazyLock::new(|| {
    let hot = workload("hot");
    let mut run = Run::new("unprivileged");
    run.args(["emulate", "--out", "out", "--copy"])
        .args([&hot])
        .args(["--", "sh", "-ec", UNPRIVILEGED, "sh"])
        .args([&hot])
        .args([ROUNDS_FOR_RANKING])
        .output()
        .success();
    run.dir().join("out")
});

fn assert_branches_recorded(folder: &str) {
    let id = read_text(RESULTS.join("id"));
    assert!(!id.contains("uid=0(") && id.contains("(kvm)"), "{id}");
    let recording = Recording::new(RESULTS.join(folder).join("perf.data"));
    assert_hot_ranking(&recording.samples());
    assert_hot_stacks(&recording);
}

#[test]
#[ignore = "long"]
fn ordinary_user_records_branches_at_paranoid_2() {
    assert_branches_recorded("paranoid-2");
}

#[test]
#[ignore = "long"]
fn ordinary_user_records_branches_at_paranoid_3() {
    assert_branches_recorded("paranoid-3");
}

#[test]
#[ignore = "long"]
fn probe_says_why_cache_misses_are_not_supported() {
    let output = Run::new("probe")
        .args(["probe", "--host", "emulated"])
        .output();
    let report = output.success().stdout_text();
    assert!(report.contains("cache-misses"), "{report}");
    assert!(report.contains("no PMU"), "{report}");
}

/// QEMU may lose the timer's interrupt, which any other interrupt to that CPU brings back.
#[test]
#[ignore = "long"]
fn each_cpu_of_an_idle_emulated_host_is_interrupted_from_outside() {
    // CPU 0 runs no guest.
    let script = "
        others() { awk '!/CPU|LOC/ { a += $3; b += $4 } END { print a, b }' /proc/interrupts; }
        others; sleep 5; others";
    let output = Run::new("heartbeat")
        .args(["emulate", "--cpus", "2", "--", "sh", "-c", script])
        .output();
    let text = output.success().stdout_text();
    let counts = Vec::from_iter(text.split_whitespace().map(|n| n.parse::<u64>().unwrap()));
    for cpu in 0..2 {
        assert!(counts[2 + cpu] - counts[cpu] >= 20, "{text}");
    }
}

/// With a guest on QEMU's first CPU, this ends in a triple fault of either machine within seconds.
#[test]
#[ignore = "long"]
fn one_cpu_may_restore_its_fpu_while_another_leaves_the_guest() {
    let program = workload("restore_fpu");
    let script = r#"for cpus in 1 2; do taskset $cpus "$1" 10000 & done; wait"#;
    let mut run = Run::new("restore-fpu");
    run.args(["run", "--cpus", "2", "--copy"])
        .args([&program])
        .args(["--", "sh", "-c", script, "sh"])
        .args([&program]);
    assert_eq!(run.output().success().stdout_text(), "10000\n10000\n");
}

/// QEMU now and then aborts if Linux has such a device to unmap and size.
#[test]
#[ignore = "one more boot"]
fn no_device_of_the_emulated_host_is_in_its_memory_map() {
    const IORESOURCE_IO: u64 = 0x100;
    const IORESOURCE_MEM: u64 = 0x200;
    let output = Run::new("pci-resources")
        .args([
            "emulate",
            "--",
            "sh",
            "-c",
            "cat /sys/bus/pci/devices/*/resource",
        ])
        .output();
    let text = output.success().stdout_text();
    let flags = |line: &str| u64::from_str_radix(line.rsplit_once(" 0x").unwrap().1, 16).unwrap();
    let all = text.lines().map(flags).fold(0, |all, flags| all | flags);
    assert_eq!(
        all & (IORESOURCE_IO | IORESOURCE_MEM),
        IORESOURCE_IO,
        "{text}"
    );
}

#[test]
#[ignore = "one more boot"]
fn an_emulated_host_without_bpf_works_and_warns() {
    // Without this function, BPF does not learn of the modules' tracepoints.
    let output = Run::new("no-bpf")
        .args(["emulate", "--append", "initcall_blacklist=bpf_event_init"])
        .args(["--", "true"])
        .output();
    let log = output.success().stderr_text();
    assert!(log.contains("CONFIG_BPF_EVENTS"), "{log}");
}

#[test]
#[ignore = "long"]
fn an_emulated_host_that_never_starts_is_reported() {
    let output = Run::new("no-init")
        .args(["emulate", "--append", "rdinit=/none", "--", "true"])
        .output();
    let log = output.stderr_text();
    assert!(log.contains("the emulated host stopped"), "{log}");
}
