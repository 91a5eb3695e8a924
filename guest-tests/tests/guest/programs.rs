// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Programs that we did not write, run from a user's folder with no option but a timeout.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use vm_pmu_guest_tests::{Run, read_text, shell, stdout_of, vm_pmu_path};

/// Prepares `vm-pmu run -- COMMAND` in a folder with these files.
pub fn project(name: &str, files: &[(&str, &str)], command: &[&str]) -> Run {
    let mut run = Run::new(name);
    for (path, text) in files {
        let path = run.dir().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    run.args(["run", "--timeout", "550", "--"]).args(command);
    run
}

#[test]
#[ignore = "long"]
fn node_runs_a_script_with_a_module() {
    let files = [
        (
            "main.js",
            "require('fs').writeFileSync('out', `${require('twice')(21)}`); console.log('done')",
        ),
        ("node_modules/twice/index.js", "module.exports = x => 2 * x"),
    ];
    let mut run = project("node", &files, &["node", "main.js"]);
    assert_eq!(run.output().success().stdout_text(), "done\n");
    assert_eq!(read_text(run.dir().join("out")), "42");
}

#[test]
#[ignore = "long"]
fn make_builds_with_gcc_once_and_without_a_word_about_clocks() {
    let files = [
        ("Makefile", "hello: hello.o\n"),
        (
            "hello.c",
            "#include <stdio.h>\nint main(void) { puts(\"hello\"); }\n",
        ),
    ];
    let mut run = project("make", &files, &["sh", "-ec", "make -s; make -q; ./hello"]);
    run.command().env("VM_PMU_LOG", "off");
    let output = run.output();
    assert_eq!(
        (&*output.success().stdout_text(), &*output.stderr_text()),
        ("hello\n", "")
    );
    assert_eq!(shell(run.dir(), "make -q; ./hello", &[]), "hello\n");
}

#[test]
#[ignore = "long"]
fn cargo_tests_a_crate() {
    let files = [
        (
            "Cargo.toml",
            "[package]\nname = 'a'\nedition = '2021'\n[lib]\ndoctest = false\n[workspace]\n",
        ),
        ("src/lib.rs", "#[test] fn adds() { assert_eq!(1 + 1, 2) }"),
    ];
    let mut run = project("cargo", &files, &["cargo", "test", "--offline"]);
    run.command().env_remove("CARGO_TARGET_DIR");
    let text = run.output().success().stdout_text();
    assert!(text.contains("test adds ... ok"), "{text}");
    assert!(run.dir().join("target/debug/deps").is_dir());
}

#[test]
#[ignore = "long"]
fn sort_takes_megabytes_from_a_pipe() {
    const LINES: u64 = 500_009;
    let mut run = project("sort", &[], &["sort", "-n"]);
    run.command().stdin(Stdio::piped());
    let output = run.output_with(|child| {
        let lines = (0..LINES).map(|line| format!("{}\n", line * 7919 % LINES));
        let mut stdin = child.stdin.take().unwrap();
        stdin
            .write_all(lines.collect::<String>().as_bytes())
            .unwrap();
    });
    let sorted = (0..LINES).map(|line| format!("{line}\n"));
    assert!(output.success().stdout_text() == sorted.collect::<String>());
}

const WORK: &str = "
import json, os
for _ in range(300):
    json.loads(json.dumps(list(range(1000))))
    bytes(bytearray(1 << 20))
    os.urandom(1 << 14)
";

fn assert_symbols_outlive_the_guest(suite: &str) {
    let command = ["perf", "record", "-g", "/usr/bin/python3", "work.py"];
    let mut run = project(&format!("symbols-{suite}"), &[("work.py", WORK)], &command);
    run.command().env("VM_PMU_DEBIAN", suite);
    let log = run.output().success().stderr_text();
    assert!(
        log.contains(&format!("vm-pmu perf --debian {suite} -- report")),
        "{log}"
    );

    let mut perf = Command::new(vm_pmu_path());
    perf.current_dir(run.dir()).env("VM_PMU_DEBIAN", suite);
    perf.args("perf -- report --stdio -q -g none -s dso,sym".split(' '));
    let report = stdout_of(&mut perf);
    for (file, symbol) in [
        ("python3", "[.] Py"),
        ("libc.so", "[.] __"),
        ("kernel", "] asm_exc_page_fault"),
    ] {
        let shows = |line: &str| line.contains(file) && line.contains(symbol);
        assert!(report.lines().any(shows), "{symbol} of {file}:\n{report}");
    }
    // Symbols of another kernel would name functions that this program never reaches.
    assert!(report.contains("] handle_mm_fault") && report.contains("getrandom"));
}

#[test]
#[ignore = "long"]
fn a_recording_of_python_has_all_its_symbols_on_the_host() {
    assert_symbols_outlive_the_guest("trixie");
}

#[test]
#[ignore = "long"]
fn so_has_one_from_the_newest_perf() {
    assert_symbols_outlive_the_guest("trixie-backports");
}

#[test]
#[ignore = "long"]
fn what_the_clock_cannot_give_is_answered_with_the_option_that_does() {
    for (name, options) in [
        ("lbr", "--call-graph lbr"),
        ("taken", "-e br_inst_retired.near_taken:u -c 1000"),
        ("raw", "-e br_inst_retired.cond:u -c 1000"),
    ] {
        let command = Vec::from_iter(
            ["perf record", options, "true"]
                .into_iter()
                .flat_map(|text| text.split(' ')),
        );
        let output = project(&format!("hint-{name}"), &[], &command).output();
        assert!(
            output.stderr_text().contains("--counters exact"),
            "{output}"
        );
    }
}
