// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The harness for tests that boot guests with the `vm-pmu` command.
//!
//! A boot is slow, so one [`Suite`] serves many tests. The first test that asks for a result boots
//! the guest, which runs all the suite's cases:
//!
//! ```no_run
//! use vm_pmu_guest_tests::Suite;
//!
//! static GUEST: Suite = Suite::new("example", |plan| {
//!     plan.options(["--cpus", "2"])
//!         .workloads(["hot"])
//!         .case("record", "perf record -e cycles:u -c 10000000 hot")
//! });
//!
//! let samples = GUEST.passed("record").recording().samples();
//! assert!(samples.iter().any(|s| s.symbol == "three_quarters"));
//! ```
//!
//! Every function here reports a failure by panicking, with the output that explains it.

mod cargo;
mod command;
mod execution;
mod footprint;
mod functions;
mod measure;
mod program;
mod recording;
mod scripted;
mod stat;
mod suite;
mod workload;

use std::path::{Path, PathBuf};
use std::{env, fs};

pub use cargo::{build, build_library_tests};
pub use command::{Output, Run, shell, stdout_of, vm_pmu_path};
pub use execution::{Counts, Step, execution};
pub use footprint::translator_footprint;
pub use measure::{
    ALL_EXITS, Measurement, TEXT_PROGRAMS, TEXTS, measure_programs, python_library, tsc_hz,
};
pub use program::{BranchKind, Instruction, Program};
pub use recording::{Branch, Recording, Sample, is_kernel, share};
pub use scripted::ScriptedHost;
pub use stat::{Count, Stat};
pub use suite::{Case, Plan, Suite};
pub use workload::{workload, workload_source};

/// The root of the repository.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The folder that keeps the workloads and each run's files: `target/PROFILE/guest-tests`.
fn output_root() -> PathBuf {
    let test_binary = env::current_exe().unwrap();
    test_binary.ancestors().nth(2).unwrap().join("guest-tests")
}

/// An empty folder of this name, which outlives the test so that a failure can be examined.
pub fn scratch(name: &str) -> PathBuf {
    let dir = output_root().join(name);
    if dir.exists() {
        fs::remove_dir_all(&dir).unwrap();
    }
    fs::create_dir_all(&dir).unwrap();
    dir
}

/// Reads a file, and names it on failure.
#[track_caller]
pub fn read(path: impl AsRef<Path>) -> Vec<u8> {
    let path = path.as_ref();
    fs::read(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// Reads a text file, and names it on failure.
#[track_caller]
pub fn read_text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&read(path)).into_owned()
}

/// Parses a hexadecimal number as perf and objdump print it, with or without `0x`.
#[track_caller]
pub fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
        .unwrap_or_else(|error| panic!("{text:?} is not hexadecimal: {error}"))
}
