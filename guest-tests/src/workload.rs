// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Compiles the programs in `workloads/`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use crate::command::stdout_of;
use crate::output_root;

/// The source of a workload: `workloads/NAME.c` or `workloads/NAME.S`.
#[track_caller]
pub fn workload_source(name: &str) -> PathBuf {
    let stem = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("workloads")
        .join(name);
    ["c", "S"]
        .into_iter()
        .map(|extension| stem.with_extension(extension))
        .find(|source| source.exists())
        .unwrap_or_else(|| panic!("no source for {}", stem.display()))
}

/// Compiles a workload, once per process, and returns the program's path.
///
/// Programs are static and not position-independent, so that their addresses at run time are the
/// ones that objdump prints. Those in assembly have no C library, and are for 32 bits if their name
/// ends in `_32`. One whose name ends in `_dynamic` is not static.
#[track_caller]
pub fn workload(name: &str) -> PathBuf {
    static BUILT: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

    let program = workload_dir().join(name);
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains(name) {
        let source = workload_source(name);
        let language_flags: &[&str] = if source.extension().unwrap() == "S" {
            &["-nostdlib"]
        } else {
            &["-O1", "-fno-omit-frame-pointer", "-pthread"]
        };
        fs::create_dir_all(workload_dir()).unwrap();
        stdout_of(
            Command::new("gcc")
                .args((!name.ends_with("_dynamic")).then_some("-static"))
                .args(["-no-pie", "-fno-pie", "-Wl,--build-id"])
                .args(language_flags)
                .args(name.ends_with("_32").then_some("-m32"))
                .arg(source)
                .arg("-o")
                .arg(&program),
        );
        built.insert(name.to_owned());
    }
    program
}

/// The folder of the compiled workloads, on the host and in guests.
pub(crate) fn workload_dir() -> PathBuf {
    output_root().join("workloads")
}
