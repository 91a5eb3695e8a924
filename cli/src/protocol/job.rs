// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a machine's agent is to do, and where the image has it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::output::LOG_VARIABLE;

/// The name under which the kernel starts the agent.
pub const INIT: &str = "/init";
/// Where the agent finds its job, in JSON.
pub const JOB_FILE: &str = "/run/vm-pmu/job.json";
/// The command's `PATH`.
const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
/// The ID of group `kvm`.
pub const KVM_GROUP: u32 = 993;

/// Which machine the agent runs in.
#[derive(Debug, Serialize, Deserialize)]
pub enum Role {
    /// A guest of our VMM.
    Guest,
    /// The emulated host, with the kernel modules that make up KVM, in loading order.
    EmulatedHost { modules: Vec<PathBuf> },
    /// The guest test image, under any VMM. It has no command.
    Selftest,
}

/// What the agent is to do.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub role: Role,
    pub command: Vec<OsString>,
    pub env: Vec<(String, OsString)>,
    /// Paths under `/proc/sys`, with their values.
    pub sysctls: Vec<(String, String)>,
    /// The time since 1970 at which to start the clock of a machine that has no RTC.
    pub date: Option<std::time::Duration>,
    /// Whether to send back the working folder.
    pub send_files: bool,
}

impl Job {
    pub fn new(role: Role, command: Vec<OsString>) -> Self {
        let mut env = vec![
            ("PATH".into(), PATH.into()),
            ("HOME".into(), "/root".into()),
        ];
        // Copied libraries keep their paths, so programs must search for them as they do here.
        for name in ["LD_LIBRARY_PATH", LOG_VARIABLE] {
            env.extend(env::var_os(name).map(|value| (name.into(), value)));
        }
        Self {
            role,
            command,
            env,
            sysctls: Vec::new(),
            date: None,
            send_files: false,
        }
    }

    /// The two differ, so that a file copied from one never lands in the other.
    pub fn working_folder(&self) -> &'static Path {
        Path::new(match self.role {
            Role::Guest | Role::Selftest => "/run/vm-pmu/guest",
            Role::EmulatedHost { .. } => "/run/vm-pmu/host",
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn a_job_keeps_arguments_that_are_not_text() {
        let command = vec![OsString::from_vec(b"a \"b\"\n\xff".to_vec())];
        let json = serde_json::to_string(&Job::new(Role::Guest, command.clone())).unwrap();
        assert_eq!(serde_json::from_str::<Job>(&json).unwrap().command, command);
    }
}
