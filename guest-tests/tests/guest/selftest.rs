// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest test image: its cases pass on our PMU, skip on none and fail on a broken one.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use vm_pmu_guest_tests::{Output, Run, read, read_text, repository};

/// The lines of `tap` that give a result.
fn results(tap: &str) -> Vec<&str> {
    let is_result = |line: &&str| line.starts_with("ok ") || line.starts_with("not ok ");
    tap.lines().filter(is_result).collect()
}

/// The number of cases, by the manual's table.
fn cases() -> usize {
    let manual = read_text(repository().join("docs/selftest.md"));
    let (_, table) = manual.split_once("| Case | Demands |").unwrap();
    let rows = table.lines().skip(2).map_while(|row| row.split('|').nth(1));
    rows.map(|names| names.split(',').count()).sum()
}

fn assert_passes(name: &str, model: &str, source: &str, options: &[&str]) {
    let mut run = Run::new(&format!("selftest-{name}"));
    run.args(["selftest", "--model", model, "--counters", source])
        .args(["--junit", "results.xml"])
        .args(options);
    let output = run.output();
    let tap = output.stdout_text();
    assert!(output.status == 0, "{tap}{output}");
    assert_eq!(results(&tap).len(), cases(), "{tap}");
    assert!(tap.contains(&format!("model {model}, source {source}")));
    let kernel = if options == OLD_KERNEL { "6.1." } else { "" };
    assert!(tap.contains(&format!("guest kernel: {kernel}")), "{tap}");
    let totals = format!("tests=\"{}\" failures=\"0\"", cases());
    assert!(read_text(run.dir().join("results.xml")).contains(&totals));
}

const OLD_KERNEL: &[&str] = &["--kernel", "debian-6.1"];

macro_rules! passes {
    ($($(#[$attribute:meta])* $name:ident: $model:ident, $source:ident, $options:expr;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            assert_passes(stringify!($name), stringify!($model), stringify!($source), $options);
        }
    )*};
}

passes! {
    #[ignore = "long"] icx_exact: icx, exact, &[];
    spr_clock: spr, clock, &[];
    zen4_exact: zen4, exact, &[];
    #[ignore = "long"] icx_clock: icx, clock, &[];
    #[ignore = "long"] spr_exact: spr, exact, &["--cpus", "2"];
    #[ignore = "long"] gnr_clock: gnr, clock, &[];
    #[ignore = "long"] gnr_exact: gnr, exact, &[];
    #[ignore = "long"] srf_clock: srf, clock, &[];
    #[ignore = "long"] srf_exact: srf, exact, &[];
    #[ignore = "long"] zen4_clock: zen4, clock, &[];
    #[ignore = "long"] zen5_clock: zen5, clock, &[];
    #[ignore = "long"] old_icx_clock: icx, clock, OLD_KERNEL;
    #[ignore = "long"] old_icx_exact: icx, exact, OLD_KERNEL;
    #[ignore = "long"] old_spr_clock: spr, clock, OLD_KERNEL;
    #[ignore = "long"] old_spr_exact: spr, exact, OLD_KERNEL;
    #[ignore = "long"] old_zen4_clock: zen4, clock, OLD_KERNEL;
    #[ignore = "long"] old_zen4_exact: zen4, exact, OLD_KERNEL;
}

/// Boots a broken PMU for each pair of arguments: a sabotage, and the cases to run.
///
/// The shim sees only exits, so there are no bursts.
const SABOTAGE: &str = r#"
    shim=$1
    shift
    while [ $# != 0 ]; do
        SABOTAGE=$1 LD_PRELOAD=$shim vm-pmu selftest --model spr --counters exact --no-bursts \
            --case "$2" | sed "s/^/$1: /"
        shift 2
    done
"#;

/// Each sabotage, the case that it must fail, and one that it must not.
const SABOTAGES: [[&str; 3]; 4] = [
    ["reversed-branches", "lbr-order", "pebs-branches"],
    ["short-record", "pebs-registers", "cycles"],
    ["off-by-one", "instructions", "branches"],
    ["lost-interrupt", "overflow", "lbr-order"],
];

static SABOTAGED: LazyLock<Output> = LazyLock::new(|| {
    let mut run = Run::preloadable("selftest-sabotage");
    let shim = run.dir().join("sabotage.so");
    let mut gcc = Command::new("gcc");
    gcc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"])
        .arg(&shim)
        .arg(repository().join("guest-tests/tests/guest/sabotage.c"));
    assert!(gcc.status().unwrap().success());
    run.args(["emulate", "--copy"])
        .args([&shim])
        .args(["--", "sh", "-c", SABOTAGE, "sh"])
        .args([&shim]);
    for [sabotage, fails, passes] in SABOTAGES {
        run.args([sabotage, &format!("{fails},{passes}")]);
    }
    run.output()
});

#[test]
#[ignore = "long"]
fn a_broken_device_fails_the_matching_case() {
    let text = SABOTAGED.success().stdout_text();
    for [sabotage, fails, passes] in SABOTAGES {
        let has = |status: &str, case: &str| {
            let start = format!("{sabotage}: {status} ");
            let mut lines = text.lines();
            lines.any(|line| line.starts_with(&start) && line.ends_with(&format!(" - {case}")))
        };
        assert!(has("not ok", fails) && has("ok", passes), "{text}");
    }
}

#[test]
#[ignore = "long"]
fn a_required_case_may_not_skip() {
    let output = Run::new("selftest-required")
        .args(["selftest", "--model", "spr", "--case", "cycles"])
        .args(["--append", "vm-pmu.unbacked=cycles"])
        .output();
    assert_eq!(output.status, 1, "{output}");
    let expected = "not ok 1 - cycles\n# it is required, but cycles is listed as unbacked\n";
    assert!(output.stdout_text().contains(expected), "{output}");
}

fn write_image(name: &str) -> Run {
    let mut run = Run::new(name);
    run.command().env("VM_PMU_LOG", name).env("TZ", name);
    run.args(["image", "--out", "an image"]).output().success();
    run
}

#[test]
#[ignore = "long"]
fn the_initramfs_is_reproducible() {
    let [first, second] = ["image-1", "image-2"].map(|name| {
        let image = write_image(name).dir().join("an image");
        let initramfs = read(image.join("initramfs.cpio"));
        fs::remove_dir_all(image).unwrap();
        initramfs
    });
    assert!(first == second);
}

#[test]
#[ignore = "long"]
fn plain_qemu_skips_every_case_and_powers_off() {
    let manual = read_text(repository().join("docs/selftest.md")).replace("\\\n", "");
    let command = manual.lines().find(|line| line.starts_with("vm-pmu qemu "));
    let words = shell_words::split(command.unwrap()).unwrap();
    let image = write_image("image-qemu").dir().join("an image");
    let mut run = Run::new("plain-qemu");
    fs::rename(image, run.dir().join("image")).unwrap();
    // Without -no-reboot, only a power-off ends QEMU.
    run.args(&words[1..]).timeout(Duration::from_secs(180));
    let tap = run.output().success().stdout_text();
    assert!(tap.contains(&format!("\n1..{}\r\n", cases())), "{tap}");
    let is_skip = |line: &&str| line.starts_with("ok ") && line.contains(" # SKIP ");
    let skips = results(&tap).into_iter().filter(is_skip);
    assert_eq!(skips.count(), cases(), "{tap}");
}
