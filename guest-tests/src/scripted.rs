// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The emulated host, with the PMU of the `scripted-host` library.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::command::stdout_of;
use crate::{Run, repository};

/// Takes the folder that stands in for sysfs, the library, its script, more setup, and the command.
const PRELUDE: &str = r#"
    mount --bind "$1/modalias" /sys/devices/system/cpu/modalias
    mount --bind "$1/devices" /sys/bus/event_source/devices
    export LD_PRELOAD="$2" SCRIPTED_HOST="$3"
    eval "$4"
    shift 4
    exec "$@"
"#;

fn library() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let messages = stdout_of(
            Command::new(env!("CARGO"))
                .current_dir(repository())
                .args(["rustc", "-p", "vm-pmu-scripted-host", "--crate-type=cdylib"])
                .arg("--message-format=json-render-diagnostics"),
        );
        messages
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|message| message["target"]["name"] == "vm_pmu_scripted_host")
            .find_map(|message| message["filenames"][0].as_str().map(PathBuf::from))
            .expect("cargo built no library")
    });
    &PATH
}

/// A host whose perf system calls, and the files of sysfs that describe its PMU, are scripted.
///
/// `scripted-host/src/counters.rs` says what its counters count.
pub struct ScriptedHost {
    /// Linux's number for the vendor, which is 0 for Intel and 2 for AMD, the family and the model.
    pub cpu: [u32; 3],
    /// The names of the PMUs in sysfs, with their types.
    pub pmus: Vec<(&'static str, u32)>,
    /// The value of `$SCRIPTED_HOST`.
    pub script: &'static str,
    /// Shell commands to run first, as root.
    pub setup: &'static str,
    /// The files and folders to bring along.
    pub copies: Vec<PathBuf>,
}

impl Default for ScriptedHost {
    /// A Sapphire Rapids that does all that it is asked.
    fn default() -> Self {
        Self {
            cpu: [0, 6, 0x8f],
            pmus: vec![("software", 1), ("cpu", 4)],
            script: "",
            setup: "",
            copies: Vec::new(),
        }
    }
}

impl ScriptedHost {
    /// Makes the arguments that `run` gets next a command in this host, such as `vm-pmu probe`.
    /// The files that the command writes arrive in the run's folder. The run must be
    /// [`Run::preloadable`].
    pub fn enter(&self, run: &mut Run) {
        let sysfs = run.dir().join("sysfs");
        for (name, number) in &self.pmus {
            let folder = sysfs.join("devices").join(name);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("type"), format!("{number}\n")).unwrap();
        }
        let [vendor, family, model] = self.cpu;
        let alias = format!("cpu:type:x86,ven{vendor:04X}fam{family:04X}mod{model:04X}:feature:\n");
        fs::write(sysfs.join("modalias"), alias).unwrap();

        run.args(["emulate", "--out", "."]);
        let copies = self.copies.iter().map(PathBuf::as_path);
        for path in copies.chain([&sysfs, library()]) {
            run.args(["--copy"]).args([path]);
        }
        run.args(["--", "sh", "-ec", PRELUDE, "sh"])
            .args([&sysfs, library()])
            .args([self.script, self.setup]);
    }
}
