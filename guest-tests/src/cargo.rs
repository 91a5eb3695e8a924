// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Builds the workspace's programs, which Cargo does for another package's tests only when asked.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::command::stdout_of;
use crate::repository;

const TARGET: Option<&str> = match cfg!(target_env = "musl") {
    true => Some("--target=x86_64-unknown-linux-musl"),
    false => None,
};

/// Builds a `--bin` or an `--example` with the tests' own profile and C library.
pub fn build(kind: &str, name: &str) -> PathBuf {
    build_for(TARGET, ["build", kind, name], name)
}

/// The same for the program that holds the library's own tests.
pub fn build_library_tests() -> PathBuf {
    build_for(TARGET, ["test", "--lib", "--no-run"], "vm_pmu")
}

/// Builds for the machine's default target, whose programs are linked dynamically.
pub(crate) fn build_dynamic(kind: &str, name: &str) -> PathBuf {
    build_for(None, ["build", kind, name], name)
}

fn build_for(target: Option<&str>, command: [&str; 3], name: &str) -> PathBuf {
    let messages = stdout_of(
        Command::new(env!("CARGO"))
            .current_dir(repository())
            .args(command)
            .arg("--workspace")
            .args(target)
            .args((!cfg!(debug_assertions)).then_some("--release"))
            .arg("--message-format=json-render-diagnostics"),
    );
    messages
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|message| message["target"]["name"] == name)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .expect("cargo built no executable")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn programs_use_the_tests_own_c_library() {
        let needs_glibc = |program: PathBuf| {
            stdout_of(Command::new("readelf").arg("--dynamic").arg(program)).contains("libc.so.6")
        };
        let tests = std::env::current_exe().unwrap();
        assert_eq!(needs_glibc(build("--bin", "vm-pmu")), needs_glibc(tests));
        assert!(needs_glibc(build_dynamic("--bin", "vm-pmu")));
    }
}
