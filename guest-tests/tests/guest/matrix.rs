// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The README's first command on Debian's kernels, each as host and guest, with its perf and QEMU.

use vm_pmu_guest_tests::{
    Recording, Run, Suite, read_text, repository, vm_pmu_path, workload_source,
};

use crate::checks::assert_hot_ranking;

const OLDEST: &str = "bookworm-backports";
const NEWEST: &str = "trixie-backports";

/// The README's first block of commands.
fn readme_command() -> String {
    let readme = read_text(repository().join("README.md"));
    let (_, block) = readme.split_once("```sh\n").unwrap();
    block.split_once("```").unwrap().0.into()
}

/// The perf and the guest's kernel come from `guest`, and the host's kernel from `host`.
#[track_caller]
fn assert_readme_profiles(host: &str, guest: &'static str) {
    let script = format!(
        "cc -O1 -o my-program \"$HOT\" || exit\nvm-pmu() {{ \"$VM_PMU_BIN\" \"$@\"; }}\n{}",
        readme_command().replace("vm-pmu run", "vm-pmu run --timeout 400")
    );
    let mut run = Run::shell(&format!("matrix-{guest}-on-{host}"), r#"exec bash -c "$0""#);
    run.args([script])
        .command()
        .env("HOT", workload_source("hot"))
        .env("VM_PMU_BIN", vm_pmu_path())
        .env("VM_PMU_HOST", "emulated")
        .env("VM_PMU_DEBIAN", guest)
        .env("VM_PMU_HOST_KERNEL", format!("debian-{host}"));
    let output = run.output();

    let text = output.success().stdout_text();
    let symbols = |line: &str| {
        let rest = line.split("[.] ").skip(1);
        Vec::from_iter(rest.filter_map(|rest| rest.split(' ').next())).join(" to ")
    };
    let lines = text.lines().filter(|line| line.contains("[.] ")).take(2);
    let expected = [
        "three_quarters to three_quarters",
        "one_quarter to one_quarter",
    ];
    assert_eq!(Vec::from_iter(lines.map(symbols)), expected, "{output}");
    assert_hot_ranking(&Recording::from_debian(run.dir().join("perf.data"), Some(guest)).samples());
}

#[test]
fn readme_profiles_on_trixie_backports() {
    assert_readme_profiles(NEWEST, NEWEST);
}

#[test]
#[ignore = "long"]
fn readme_profiles_on_trixie() {
    assert_readme_profiles("trixie", "trixie");
}

#[test]
#[ignore = "long"]
fn readme_profiles_on_bookworm_backports() {
    assert_readme_profiles(OLDEST, OLDEST);
}

#[test]
#[ignore = "long"]
fn readme_profiles_the_oldest_guest_on_the_newest_host() {
    assert_readme_profiles(NEWEST, OLDEST);
}

#[test]
#[ignore = "long"]
fn readme_profiles_the_newest_guest_on_the_oldest_host() {
    assert_readme_profiles(OLDEST, NEWEST);
}

static GUEST: Suite = Suite::new("matrix", |plan| {
    plan.debian(NEWEST)
        .workloads(["hot"])
        .options(["--copy", "/usr/bin/readelf"])
        .case("versions", "uname -r; perf --version")
        .case("alone", "readelf --version; env")
        .case(
            "measured",
            "perf stat -e cycles sh -c 'readelf --version; env'",
        )
        .case("nested", "perf stat -e cycles perf --version")
        .case("record", "perf record -e cycles:u -c 10000000 hot 20")
});

#[test]
#[ignore = "long"]
fn another_releases_perf_keeps_its_libraries_to_itself() {
    let versions = GUEST.passed("versions").stdout_text();
    assert!(!versions.contains("6.12."), "{versions}");
    let [alone, measured] = ["alone", "measured"].map(|case| {
        let text = GUEST.passed(case).stdout_text();
        assert!(text.starts_with("GNU readelf"), "{text}");
        let loader_variables = text.lines().filter(|line| line.starts_with("LD_"));
        Vec::from_iter(loader_variables.map(str::to_owned))
    });
    assert_eq!(alone, measured);
    GUEST.passed("nested");
    assert_hot_ranking(&GUEST.passed("record").recording().samples());
}
