// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A profile from the clock, as input to BOLT. The commands are those of `docs/bolt.md`.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use vm_pmu_guest_tests::{Plan, scratch, vm_pmu_path, workload_source};

use crate::models::SPR_CLOCK;

fn run(command: &mut Command) -> String {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = scratch("bolt").join("words");
    let flags = [
        "-O2",
        "-fno-reorder-blocks-and-partition",
        "-Wl,--emit-relocs",
        "-o",
    ];
    run(Command::new("gcc")
        .args(flags)
        .arg(&program)
        .arg(workload_source("words")));
    program
});

pub fn profile(plan: Plan) -> Plan {
    let program = PROGRAM.to_str().unwrap();
    let quoted = shell_words::quote(program);
    plan.options(["--copy", program]).case(
        "bolt",
        format!("perf record -e cycles:upp -j any,u -c 2000000 {quoted} 100"),
    )
}

#[test]
#[ignore = "long"]
fn bolt_takes_the_profile_and_builds_a_working_program() {
    let data = SPR_CLOCK.passed("bolt").file("perf.data");
    let folder = PROGRAM.parent().unwrap();
    let perf = folder.join("perf");
    fs::write(&perf, "#!/bin/sh\nexec \"$VM_PMU\" perf -- \"$@\"\n").unwrap();
    fs::set_permissions(&perf, fs::Permissions::from_mode(0o755)).unwrap();
    let system = env::var_os("PATH").unwrap();
    let path = [folder.to_owned()]
        .into_iter()
        .chain(env::split_paths(&system));
    let log = run(Command::new("/usr/lib/llvm-19/bin/perf2bolt")
        .args(["-o", "words.fdata", "words", "-p"])
        .arg(data)
        .current_dir(folder)
        .env("VM_PMU", vm_pmu_path())
        .env("PATH", env::join_paths(path).unwrap()));
    println!("{log}");
    let number_after = |label: &str| -> f64 {
        let rest = log.split_once(label).expect(label).1;
        rest.split_whitespace().next().unwrap().parse().unwrap()
    };
    let entries = number_after(" samples and ");
    assert!(entries >= 1000.0);
    assert!(number_after("traces mismatching disassembled function contents: ") < entries / 100.0);

    let log = run(Command::new("llvm-bolt-19")
        .args(["words", "-o", "words.bolt", "-data=words.fdata"])
        .args([
            "-reorder-blocks=ext-tsp",
            "-reorder-functions=cdsort",
            "-split-functions",
        ])
        .current_dir(folder));
    assert!(
        log.contains("basic block reordering modified layout of"),
        "{log}"
    );
    let [before, after] =
        ["words", "words.bolt"].map(|name| run(Command::new(folder.join(name)).arg("3")));
    assert_eq!(before, after);
}
