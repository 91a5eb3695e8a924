// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a new user types either works, or gets one line that names the cause.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use vm_pmu_guest_tests::{Output, Run, read_text, scratch};

#[track_caller]
fn assert_one_line(text: &str, words: &[&str]) {
    let is_news = |line: &&str| !line.is_empty() && !line.contains("try '--help'");
    let lines = Vec::from_iter(text.lines().filter(is_news));
    let says_all = |line: &str| words.iter().all(|word| line.contains(word));
    assert!(matches!(lines[..], [line] if says_all(line)), "{text}");
}

#[test]
fn a_wrong_name_is_refused_before_any_boot() {
    for (args, status, cause) in [
        ("run --model spx true", 2, "icx, spr, gnr, srf, zen4"),
        ("selftest --counters spx", 2, "clock, exact"),
        ("selftest --case spx", 2, "cycles"),
        ("run --copy spx true", 125, "No such file"),
        ("run --rw spx true", 125, "No such file"),
        ("count --compare spx true", 125, "No such file"),
        ("count --compare x --threshold spx true", 2, "percentage"),
        ("run --kernel spx true", 125, "No such file"),
        ("image --out x --kernel spx", 125, "No such file"),
        ("selftest --junit spx/results.xml", 125, "No such file"),
    ] {
        let mut run = Run::new("mistake");
        run.command().env("VM_PMU_LOG", "warn");
        let output = run.args(args.split(' ')).output();
        assert_eq!(output.status, status, "{output}");
        assert_one_line(&output.stderr_text(), &["spx", cause]);
    }
}

#[test]
fn an_input_that_would_block_or_never_end_is_refused_before_any_boot() {
    let dir = scratch("mistake-inputs");
    let [fifo, huge, half, other] = ["fifo", "huge", "half", "other"].map(|name| dir.join(name));
    let mut mkfifo = Command::new("mkfifo");
    assert!(mkfifo.arg("-m755").arg(&fifo).status().unwrap().success());
    for (path, size) in [(&huge, 20 << 30), (&half, 1 << 30), (&other, 1 << 30)] {
        File::create(path).unwrap().set_len(size).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    }
    let refusal = |options: &[(&str, &Path)], words: &[&str]| {
        let mut run = Run::new("mistake-input");
        run.command().env("VM_PMU_LOG", "warn");
        run.args(["run", "--host", "emulated", "--timeout", "1"]);
        // Only an isolated guest takes BusyBox, or needs room for its copies.
        let (option, path) = options[0];
        let is_isolated = option == "--busybox" || option == "--copy" && path != fifo;
        run.args(is_isolated.then_some("--isolated"));
        for (option, path) in options {
            run.args([option]).args([path]);
        }
        let output = run.args(["true"]).output();
        assert_eq!(output.status, 125, "{options:?}: {output}");
        assert_one_line(&output.stderr_text(), words);
    };

    let irregular = "not a regular file";
    for (option, as_fifo, as_huge) in [
        ("--kernel", irregular, "larger than"),
        ("--host-kernel", irregular, "larger than"),
        ("--perf", irregular, "larger than"),
        ("--busybox", irregular, "larger than"),
        ("--qemu", irregular, "larger than"),
        ("--replay", irregular, "too large"),
        ("--copy", "neither a file nor", "larger than"),
        ("--baseline", "nothing writes", "not the output of"),
    ] {
        refusal(&[(option, &fifo)], &["/fifo", as_fifo]);
        refusal(&[(option, &huge)], &["/huge", as_huge]);
    }
    refusal(&[("--stats", &fifo)], &["/fifo", "nothing reads"]);
    refusal(&[("--kernel", &half)], &["/half", "neither a bzImage"]);
    refusal(&[("--copy", &half), ("--copy", &other)], &["exceed 2G"]);
    fs::remove_dir_all(dir).unwrap();
}

/// A script and a dynamically linked program with spaces in their paths, on a kernel whose PMU
/// driver never starts.
static SCRIPT: LazyLock<Output> = LazyLock::new(|| {
    let mut run = Run::new("mistake-script");
    let dir = run.dir().join("my files");
    let script = dir.join("my script");
    fs::create_dir(&dir).unwrap();
    fs::copy("/usr/bin/readelf", dir.join("my program")).unwrap();
    let text = "#!/usr/bin/env bash\n\"${BASH_SOURCE%/*}/my program\" --version\n";
    fs::write(&script, text).unwrap();
    fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();
    run.args(["run", "--isolated", "--copy", "my files"])
        .args(["--append", "initcall_blacklist=init_hw_perf_events", "--"])
        .args([script])
        .output()
});

#[test]
#[ignore = "long"]
fn scripts_and_dynamic_programs_run_from_paths_with_spaces() {
    let text = SCRIPT.success().stdout_text();
    assert!(text.starts_with("GNU readelf"), "{text}");
}

#[test]
#[ignore = "long"]
fn a_kernel_without_a_pmu_driver_is_named() {
    assert_one_line(&SCRIPT.stderr_text(), &["kernel", "no PMU"]);
}

/// Runs in the emulated host, and keeps each command's standard error and status.
const REFUSALS: &str = r#"
    try() {
        name=$1
        shift
        "$@" 2>"$name"
        echo $? >"$name.status"
    }
    mkdir /small
    mount -t tmpfs -o size=64k small /small
    try full-image vm-pmu image --out /small
    ls -A /small >left
    try full-out vm-pmu run --out /small -- dd if=/dev/zero of=big bs=1M count=1 status=none
    rm -f /small/*
    try full-folder vm-pmu run --rw /small -- sh -c 'echo kept >/small/first; cat /dev/zero >/small/second'
    cat /small/first >first
    wc -c <"/small/second" >second
    chmod 600 /dev/kvm
    try denied su user -c 'vm-pmu run -- true'
    try fallback su user -c 'unset VM_PMU_HOST; vm-pmu probe'
"#;

static REFUSED: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut run = Run::new("mistake-host");
    run.args(["emulate", "--out", "out", "--", "sh", "-c", REFUSALS]);
    run.output().success();
    run.dir().join("out")
});

#[track_caller]
fn assert_refused(name: &str, words: &[&str]) {
    assert_one_line(&read_text(REFUSED.join(name)), words);
    assert_eq!(read_text(REFUSED.join(format!("{name}.status"))), "125\n");
}

#[test]
#[ignore = "long"]
fn a_full_disk_is_named() {
    assert_refused("full-image", &["/small", "No space left"]);
    assert_eq!(read_text(REFUSED.join("left")), "");
    assert_refused("full-out", &["/small", "No space left"]);
}

#[test]
#[ignore = "long"]
fn a_command_that_fills_the_disk_is_told_and_keeps_what_it_wrote() {
    assert_one_line(
        &read_text(REFUSED.join("full-folder")),
        &["cat", "No space left"],
    );
    assert_eq!(read_text(REFUSED.join("full-folder.status")), "1\n");
    assert_eq!(read_text(REFUSED.join("first")), "kept\n");
    assert_eq!(read_text(REFUSED.join("second")), format!("{}\n", 60 << 10));
}

#[test]
#[ignore = "long"]
fn a_denied_dev_kvm_is_named() {
    assert_refused("denied", &["/dev/kvm", "group kvm", "Permission denied"]);
    let log = read_text(REFUSED.join("fallback"));
    let expected = "vm-pmu: using the emulated host: cannot open /dev/kvm";
    assert!(log.starts_with(expected), "{log}");
}
