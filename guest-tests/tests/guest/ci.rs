// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu count`, and the job of `docs/ci.md` as an ordinary user of Ubuntu.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use vm_pmu_guest_tests::{
    Counts, Output, Run, read_text, repository, scratch, shell, stdout_of, vm_pmu_path, workload,
};

#[test]
fn count_gives_the_known_counts_and_fails_on_a_regression() {
    let program = workload("count_mix");
    let known = Counts::known("count_mix");
    // The architectural event counts far branches too.
    let branches = known.branches + known.syscalls;
    let mut run = Run::new("count");
    let earlier = json!({"instructions": known.instructions - 1, "branches": branches});
    fs::write(
        run.dir().join("base.json"),
        format!("\u{feff}{earlier}\r\n"),
    )
    .unwrap();
    run.args("count --timeout 300 --json --compare base.json --threshold 0% --".split(' '));
    let output = run.args([program]).output();
    let counts: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        counts,
        json!({"instructions": known.instructions, "branches": branches})
    );
    let log = output.stderr_text();
    assert!(
        log.contains("instructions grew") && !log.contains("branches grew"),
        "{log}"
    );
    assert_eq!(output.status, 1);
}

/// The commands of the job's step with this name.
fn step(name: &str) -> String {
    let page = read_text(repository().join("docs/ci.md"));
    let after = page.split_once(&format!("- name: {name}\n")).unwrap().1;
    let lines = after.split_once("run: |\n").unwrap().1.lines();
    Vec::from_iter(lines.take_while(|line| line.starts_with("          "))).join("\n")
}

/// Takes the root and a script, which it runs there as `nobody`, with this machine's proxy if any.
const ENTER: &str = r#"
    mount -t proc proc "$1/proc"; mount --rbind /dev "$1/dev"
    exec chroot --userspec nobody:nogroup "$1" env -C /home/user -u XDG_CACHE_HOME -u VM_PMU_CACHE \
        -u VM_PMU_DEBIAN HOME=/home/user PATH=/usr/local/bin:/usr/bin LC_ALL=C bash -ec "$2"
"#;

fn as_user_of(root: &Path, name: &str, script: &str) -> Output {
    let mut run = Run::shell(name, r#"exec unshare --mount sh -ec "$0" sh "$@""#);
    run.args([ENTER]).args([root]).args([script]).output()
}

#[test]
#[ignore = "long; needs root, for debootstrap"]
fn the_job_gates_on_ubuntu_and_where_there_is_no_apt() {
    let root = scratch("ubuntu-root");
    // Debian has no keyring for Ubuntu's base system. What `vm-pmu` fetches in there is verified.
    let make = r#"debootstrap --no-check-gpg --variant=minbase noble "$1" '' gutsy
        cp "$2" "$1/usr/local/bin"; cp /etc/resolv.conf /etc/hosts "$1/etc"
        cp /etc/apt/apt.conf.d/*proxy* "$1/etc/apt/apt.conf.d" || true
        mkdir -p "$1/home/user/base"; chown -R nobody "$1/home/user""#;
    shell(&root, make, &[&root, vm_pmu_path()]);
    // A change makes a benchmark of BASE rounds take CHANGE.
    let job = |name, base: u32, change: u32| {
        let bench = |rounds| format!("'#!/bin/sh' 'seq {rounds} | sort -r | tail -1'");
        let files = format!(
            "printf '%s\\n' {} >base/bench; printf '%s\\n' {} >bench; chmod +x bench base/bench",
            bench(base),
            bench(change)
        );
        as_user_of(&root, name, &format!("{files}\n{}", step("Compare")))
    };
    let same = job("ubuntu-same", 5000, 5000);
    assert!(
        same.success().stdout_text().contains("instructions"),
        "{same}"
    );
    assert!(same.stderr_text().contains("Get:"), "{same}");
    let slower = job("ubuntu-slower", 5000, 6000);
    assert!(
        slower.status == 1 && slower.stderr_text().contains("instructions grew"),
        "{slower}"
    );

    shell(
        &root,
        "rm -r usr/bin/apt* usr/bin/dpkg* home/user/.cache",
        &[],
    );
    let lost = as_user_of(&root, "no-apt-lost", "vm-pmu count true");
    assert!(
        lost.status == 125 && lost.stderr_text().contains("VM_PMU_MIRROR"),
        "{lost}"
    );
    let mut apt = Command::new("apt-get");
    apt.args([
        "indextargets",
        "--no-release-info",
        "--format=$(REPO_URI)",
        "Component: main",
    ]);
    let mirrors = stdout_of(&mut apt);
    let mirror = mirrors
        .lines()
        .find(|uri| uri.ends_with("/debian/"))
        .unwrap();
    let script = format!(
        "VM_PMU_MIRROR={} vm-pmu count --timeout 300 true",
        shell_words::quote(mirror)
    );
    let counted = as_user_of(&root, "no-apt", &script);
    assert!(
        counted.success().stdout_text().contains("instructions"),
        "{counted}"
    );
    fs::remove_dir_all(root).unwrap();
}
