// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest's own debuggers, watchdog, CPU hot-plug, 32-bit programs and kexec, beside its PMU.

use vm_pmu_guest_tests::{Program, Recording, Run, Suite, read_text, workload};

use crate::checks::{FULL_STACK, HOT_LOOPS, assert_real_ips, assert_true_stacks, stacks_in};

const RECORD: &str = "perf record -BN --no-bpf-event";

/// Linux 6.12's scheduler may warn if this server's timer fires while its CPU goes offline. It also
/// warns if another CPU switches the server off while that is active.
const NO_FAIR_SERVER: &str =
    "taskset 2 sh -c 'echo 0 >/sys/kernel/debug/sched/fair_server/cpu1/runtime'";

static GUEST: Suite = Suite::new("living", |plan| {
    let traced = format!("{RECORD} -e cycles:pp -b -c 20000000");
    let watchdog = |state| format!("echo {state} >/proc/sys/kernel/nmi_watchdog");
    plan.options(["--cpus", "2", "--counters", "clock"])
        .workloads(["debugger"])
        .case(
            "during",
            format!(
                "{traced} sh -c 'debugger step; debugger watch 1 0'
                perf stat -o stat -e cycles sh -c 'debugger step; debugger watch 3 0'"
            ),
        )
        // The pause lets the PMU find that it is no longer in use.
        .case("after", "sleep 2; debugger step; debugger watch 4 0")
        .case(
            "watchdog",
            format!(
                "{}; debugger step; debugger watch 3 500; debugger watch 4 500
                cat /proc/sys/kernel/nmi_watchdog; {}",
                watchdog(1),
                watchdog(0)
            ),
        )
});

static HOTPLUG: Suite = Suite::new("hotplug", |plan| {
    let online = |state| format!("echo {state} >/sys/devices/system/cpu/cpu1/online");
    plan.options(["--cpus", "2", "--counters", "clock"])
        .workloads(["hot"])
        .case(
            "hotplug",
            format!(
                "{NO_FAIR_SERVER}
                {RECORD} -o all.data --synth=no -a -e cycles:pp -c 10000000 sh -c '{}; hot 1 100000; {}'
                {RECORD} -e cycles:upp -b -c 1000000 taskset 2 hot 1 3000000",
                online(0),
                online(1)
            ),
        )
});

fn printed(case: &str) -> Vec<u64> {
    let text = GUEST.passed(case).stdout_text();
    text.lines().map(|line| line.parse().unwrap()).collect()
}

/// The samples in `hot`, which must be at its instructions, with true branches.
fn assert_true_profile(recording: &Recording) {
    let program = Program::workload("hot");
    // The others are in the programs that start it, or pass through the vDSO.
    let (mut samples, mut stacks) = (recording.samples(), stacks_in(recording, HOT_LOOPS));
    samples.retain(|sample| HOT_LOOPS.contains(&&*sample.symbol));
    stacks.retain(|stack| stack.iter().all(|b| program.instruction(b.to).is_some()));
    assert_real_ips(&program, &samples);
    assert_true_stacks(&program, &stacks);
}

#[test]
#[ignore = "long"]
fn stepping_and_watchpoints_work_during_a_profile() {
    assert_eq!(printed("during"), [50, 5, 50, 15]);
}

#[test]
#[ignore = "long"]
fn stepping_and_all_four_watchpoints_work_after_a_profile() {
    assert_eq!(printed("after"), [50, 20]);
}

#[test]
#[ignore = "long"]
fn the_nmi_watchdog_leaves_three_watchpoints_and_the_host_says_so() {
    assert_eq!(printed("watchdog"), [50, 15, 15, 1]);
    assert!(GUEST.total("guest_breakpoints_late") > 0);
    assert!(GUEST.total("guest_breakpoints_displaced") > 0);
    for warning in ["30 ms late", "out of effect"] {
        assert_eq!(GUEST.host_log().matches(warning).count(), 1);
    }
}

#[test]
#[ignore = "long"]
fn a_cpu_profiles_after_it_was_offline() {
    let case = HOTPLUG.passed("hotplug");
    assert!(
        case.dmesg.contains("CPU 1 is now offline"),
        "{}",
        case.dmesg
    );
    assert_true_profile(&case.recording());
}

#[test]
#[ignore = "long"]
fn a_32_bit_program_has_a_true_profile() {
    static GUEST: Suite = Suite::new("compat", |plan| {
        plan.options(["--cpus", "2", "--counters", "clock"])
            .workloads(["calls_32"])
            .case(
                "compat",
                format!("{RECORD} -e cycles:upp -b -c 1000000 calls_32 long"),
            )
    });
    let (program, recording) = (
        Program::workload("calls_32"),
        GUEST.passed("compat").recording(),
    );
    assert_real_ips(&program, &recording.samples());
    // Such code is only stepped, so the tracer cannot see whether an instruction will come back.
    // Only those in the inner loop are worth the wait.
    let (mut in_loop, mut full) = (0, 0);
    for (sample, stack) in recording.samples().iter().zip(recording.branch_stacks()) {
        program.check_stack(&stack).unwrap();
        let text = program.instruction(sample.ip).map_or("", |i| &i.text);
        if text.starts_with("dec") && text.ends_with("%ecx") {
            in_loop += 1;
            full += usize::from(stack.len() == FULL_STACK);
        }
    }
    assert!(
        in_loop > 0 && 4 * full >= 3 * in_loop,
        "{full} of {in_loop}"
    );
    GUEST.assert_clean_log();
}

#[test]
#[ignore = "long"]
fn a_program_that_is_sampled_with_a_period_of_one_finishes() {
    static GUEST: Suite = Suite::new("period-1", |plan| {
        plan.options(["--counters", "clock"])
            .workloads(["hot"])
            .case(
                "period-1",
                format!("{RECORD} -e cycles -c 1 hot 5 && {RECORD} -e cycles:pp -b -c 1 hot 5"),
            )
    });
    assert!(!GUEST.passed("period-1").recording().samples().is_empty());
    assert!(GUEST.host_log().lines().count() < 10);
}

/// Runs once in each kernel, with the paths of the bzImage, `kexec` and `hot`.
const KEXEC: &str = r#"
    if grep -q second-kernel /proc/cmdline; then
        perf record -BN --no-bpf-event -e cycles:upp -b -c 1000000 "$3" 20
        dmesg >kernel.log
        exit
    fi
    cd /
    find . -xdev ! -path ./tmp/initramfs | cpio -o -H newc >/tmp/initramfs
    perf record -BN --no-bpf-event -o /tmp/first.data -a -e cycles:pp -b -c 100000000 \
        "$2" "$1" /tmp/initramfs "$(cat /proc/cmdline) second-kernel"
"#;

#[test]
#[ignore = "long"]
fn a_kernel_that_kexec_starts_in_mid_profile_can_profile() {
    let mut image = Run::new("kexec-image");
    image.args(["image", "--out", "."]).output().success();
    let files = [
        image.dir().join("bzImage"),
        workload("kexec"),
        workload("hot"),
    ];
    let mut run = Run::new("kexec");
    run.args(["run", "--isolated", "--out", "out", "--memory", "1G"]);
    for file in &files {
        run.args(["--copy"]).args([file]);
    }
    run.args(["--", "sh", "-ec", KEXEC, "sh"])
        .args(files)
        .output()
        .success();
    let log = read_text(run.dir().join("out/kernel.log"));
    assert!(
        log.contains("second-kernel") && !log.contains("Call Trace"),
        "{log}"
    );
    assert_true_profile(&Recording::new(run.dir().join("out/perf.data")));
}
