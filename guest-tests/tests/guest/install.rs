// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The command as users get it: installed from git, and from the packages.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use vm_pmu_guest_tests::{Recording, repository, scratch, workload};

use crate::checks::assert_hot_ranking;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Whom root becomes.
const NOBODY: u32 = 65534;

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {log}");
    String::from_utf8(output.stdout).unwrap()
}

/// Installs the command from `source` into `home`, where an ordinary user profiles a program.
fn install_and_profile(mut cargo: Command, source: &[&str], home: &Path, name: &str) {
    let root = home.join(format!("{name}-root"));
    // The dev profile takes a fraction of the time, and differs in nothing that is packaged.
    cargo.args(["install", "--debug", "--root"]).arg(&root);
    run(cargo.args(source));

    let (empty, hot) = (home.join(name), home.join("hot"));
    fs::create_dir(&empty).unwrap();
    fs::copy(workload("hot"), &hot).unwrap();
    let mut vm_pmu = Command::new(root.join("bin/vm-pmu"));
    if home.metadata().unwrap().uid() == NOBODY {
        chown(&empty, Some(NOBODY), None).unwrap();
        vm_pmu.uid(NOBODY).gid(NOBODY);
    }
    vm_pmu
        .current_dir(&empty)
        .env_remove("XDG_CACHE_HOME")
        .env_remove("VM_PMU_CACHE")
        .env("HOME", home)
        .args(["run", "--timeout", "500", "--out", ".", "--copy"])
        .arg(&hot)
        .args(["--", "perf", "record", "-e", "cycles:u", "-c", "10000000"])
        .arg(&hot);
    run(&mut vm_pmu);
    let recording = scratch(&format!("install-{name}")).join("perf.data");
    fs::copy(empty.join("perf.data"), &recording).unwrap();
    assert_hot_ranking(&Recording::new(recording).samples());
}

#[test]
#[ignore = "long"]
fn installed_from_git_or_packages_it_profiles_for_an_ordinary_user() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path();
    if home.metadata().unwrap().uid() == 0 {
        chown(home, Some(NOBODY), None).unwrap();
    }
    let target = repository().join("target/install");
    let cargo = || {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(repository());
        cargo.env("CARGO_TARGET_DIR", &target);
        cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1");
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "false");
        cargo
    };

    let url = format!("file://{}", repository().display());
    let source = ["--locked", "--git", &url, "vm-pmu-cli"];
    install_and_profile(cargo(), &source, home, "git");

    // Installing from them verifies the packages.
    run(cargo().args(["package", "--workspace", "--allow-dirty", "--no-verify"]));
    let [library, command] = ["vm-pmu", "vm-pmu-cli"].map(|name| {
        let package = target.join(format!("package/{name}-{VERSION}.crate"));
        run(Command::new("tar").current_dir(home).arg("xf").arg(package));
        let dir = home.join(format!("{name}-{VERSION}"));
        assert!(dir.join("LICENSE-APACHE").is_file() && dir.join("LICENSE-BSD-3-Clause").is_file());
        dir.to_str().unwrap().to_owned()
    });
    let patch = format!("patch.crates-io.vm-pmu.path={library:?}");
    let source = ["--path", &command, "--config", &patch];
    install_and_profile(cargo(), &source, home, "package");
}

#[test]
fn the_library_needs_none_of_the_commands_crates() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(repository());
    cargo.args("tree -p vm-pmu --all-features -e normal --prefix none".split(' '));
    let tree = run(&mut cargo);
    let has = |name| tree.lines().any(|l| l.split(' ').next() == Some(name));
    assert!(has("kvm-ioctls"), "{tree}");
    for name in ["anyhow", "clap", "linux-loader", "serde_json", "rustix"] {
        assert!(!has(name), "{tree}");
    }
}
