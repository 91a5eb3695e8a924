// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Other people's tools, unmodified. The commands come from `docs/tools.md`.

mod autofdo;
mod bolt;
pub mod own_events;
mod papi;
mod perf_test;
mod rr;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use vm_pmu_guest_tests::{Output, Run, read_text, repository, scratch, shell, vm_pmu_path};

const SECONDS_PER_SCRIPT: u64 = 900;

/// A folder with Debian 13's rr, PAPI and source of Lua.
static TRIXIE: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = scratch("tools-trixie");
    let script = repository().join("guest-tests/fetch-trixie.sh");
    shell(&folder, r#""$1""#, &[&script]);
    folder
});

/// The text under a heading of the page.
fn section(heading: &str) -> String {
    let page = read_text(repository().join("docs/tools.md"));
    let (_, rest) = page.split_once(&format!("# {heading}\n")).expect(heading);
    rest.split("\n#").next().unwrap().to_owned()
}

/// The blocks of commands there.
fn documented<const N: usize>(heading: &str) -> [String; N] {
    let section = section(heading);
    let blocks = section.split("```sh\n").skip(1);
    let blocks = blocks.map(|block| block.split("```").next().unwrap().to_owned());
    Vec::from_iter(blocks).try_into().expect(heading)
}

/// A user's working folder.
struct Folder {
    name: &'static str,
    dir: PathBuf,
    path: Vec<PathBuf>,
}

impl Folder {
    fn new(name: &'static str) -> Self {
        let (dir, bin) = (scratch(name), scratch(&format!("{name}-bin")));
        symlink(vm_pmu_path(), bin.join("vm-pmu")).unwrap();
        let system = env::var_os("PATH").unwrap();
        let path = [bin].into_iter().chain(env::split_paths(&system)).collect();
        Self { name, dir, path }
    }

    /// One where rr and `papi_avail` are Debian 13's.
    fn with_trixie(name: &'static str) -> Self {
        let mut folder = Self::new(name);
        folder.path.insert(0, TRIXIE.join("bin"));
        folder
    }

    fn add(&self, file: &Path) {
        fs::copy(file, self.dir.join(file.file_name().unwrap())).unwrap();
    }

    /// Runs commands that boot no guest.
    #[track_caller]
    fn shell(&self, script: &str) -> String {
        shell(&self.dir, script, &[])
    }

    /// Runs commands that do, one guest at a time. Their streams are kept under the name `step`.
    #[track_caller]
    fn run(&self, step: &str, script: &str) -> Output {
        let mut run = Run::shell(&format!("{}-{step}", self.name), r#"exec timeout "$@""#);
        run.args(["sh", &SECONDS_PER_SCRIPT.to_string(), "sh", "-ec", script])
            .timeout(Duration::from_secs(SECONDS_PER_SCRIPT + 60))
            .command()
            .current_dir(&self.dir)
            .env("PATH", env::join_paths(&self.path).unwrap());
        run.output()
    }
}

/// The number that follows `label`.
#[track_caller]
fn number_after(text: &str, label: &str) -> f64 {
    let rest = text.split_once(label).map(|(_, rest)| rest);
    let word = rest.and_then(|rest| rest.split_whitespace().next());
    let number = word.and_then(|word| word.trim_end_matches('%').parse().ok());
    number.unwrap_or_else(|| panic!("no number after {label:?} in {text}"))
}
