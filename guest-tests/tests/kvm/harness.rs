// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs each test in a process of its own, in one boot of the emulated host.

use std::env;
use std::path::PathBuf;
use std::sync::LazyLock;

use kvm_ioctls::Kvm;
use vm_pmu_guest_tests::{Run, build, read_text};

/// Set only by [`SCRIPT`].
const INSIDE: &str = "VM_PMU_INSIDE_EMULATED_HOST";

/// Takes this program, the example, and the filters for the tests' names.
const SCRIPT: &str = r#"
    export VM_PMU_INSIDE_EMULATED_HOST=1
    tests=$1 example=$2
    shift 2
    run() {
        name=$1
        shift
        timeout -s KILL 300 "$@" >"$name" 2>&1
        echo "status $?" >>"$name"
    }
    run example "$example"
    for test in $("$tests" --list "$@" | sed -n '/::/s/: test$//p'); do
        run "$test" "$tests" --exact "$test" --nocapture
    done
"#;

/// Declares tests whose bodies run in the emulated host.
macro_rules! kvm_tests {
    ($($(#[$attribute:meta])* fn $name:ident() $body:block)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            if $crate::harness::is_inside() {
                $body
            } else {
                let module = module_path!().trim_start_matches("kvm::");
                let output = $crate::harness::outcome(&format!("{module}::{}", stringify!($name)));
                assert!(output.contains("1 passed"), "{output}");
            }
        }
    )*};
}

pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

pub fn kvm() -> Kvm {
    assert!(is_inside(), "only the emulated host's KVM may be used");
    Kvm::new().unwrap()
}

/// The folder with each test's output.
static RESULTS: LazyLock<PathBuf> = LazyLock::new(|| {
    let tests = env::current_exe().unwrap();
    let example = build("--example", "embed");

    let filters = env::var("VM_PMU_CASES").unwrap_or_default();
    let mut run = Run::new("kvm");
    run.args(["emulate", "--out", "out"]);
    for program in [&tests, &example] {
        run.args(["--copy"]).args([program]);
    }
    run.args(["--", "sh", "-c", SCRIPT, "sh"])
        .args([&tests, &example])
        .args(filters.split_terminator(','))
        .output()
        .success();
    run.dir().join("out")
});

/// The output of the program `name`, which must have succeeded.
#[track_caller]
pub fn outcome(name: &str) -> String {
    let output = read_text(RESULTS.join(name));
    assert!(output.ends_with("status 0\n"), "{output}");
    output
}
