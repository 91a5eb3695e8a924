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
/// The command's `PATH`, unless it gets the caller's.
pub const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
/// The ID of group `kvm`.
pub const KVM_GROUP: u32 = 993;

/// Where an image has the files that lie over the host's tree, laid out as under `/`.
pub const LAYER: &str = "/run/vm-pmu/layer";
/// Where an image has the files that the command finds at [`OWN`].
pub const OWN_IN_IMAGE: &str = "/run/vm-pmu/own";
/// No folder of the host's can cover this one.
pub const OWN: &str = "/dev/vm-pmu";

/// Which machine the agent runs in.
#[derive(Debug, Serialize, Deserialize)]
pub enum Role {
    /// A guest of our VMM.
    Guest,
    EmulatedHost,
    /// The guest test image, under any VMM. It has no command.
    Selftest,
}

/// How a guest sees the host's files. Each path is absolute and passes no link. They are not
/// `PathBuf`s, which JSON takes only in UTF-8.
#[derive(Debug, Serialize, Deserialize)]
pub struct View {
    pub working_folder: OsString,
    /// What the guest may write to, in the order of their numbers.
    pub writable: Vec<OsString>,
    /// What lies within those, and yet gets the overlay.
    pub private: Vec<OsString>,
    pub host_name: OsString,
    pub umask: u32,
}

/// What the command's standard input is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    Null,
    Pipe,
    Socket,
    Terminal,
}

/// Where its standard output or error leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Destination {
    Stdout,
    Stderr,
    Terminal,
}

/// The settings of a terminal, as in termios(3).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terminal {
    /// The input, output, control and local modes.
    pub modes: [u32; 4],
    pub characters: [u8; libc::NCCS],
    pub rows: u16,
    pub columns: u16,
}

/// The command's standard streams.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Streams {
    pub input: Input,
    pub outputs: [Destination; 2],
    pub terminal: Option<Terminal>,
}

/// What the agent is to do.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub role: Role,
    /// The kernel's modules, in loading order.
    pub modules: Vec<PathBuf>,
    pub command: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// Paths under `/proc/sys`, with their values.
    pub sysctls: Vec<(String, String)>,
    /// Without it, the machine has only the files of its image.
    pub view: Option<View>,
    pub streams: Streams,
    /// Whether to send the kernel's symbols, the command's counts, and the working folder.
    pub send_symbols: bool,
    pub send_counts: bool,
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
            modules: Vec::new(),
            command,
            env,
            sysctls: Vec::new(),
            view: None,
            streams: Streams {
                input: Input::Null,
                outputs: [Destination::Stdout, Destination::Stderr],
                terminal: None,
            },
            send_symbols: false,
            send_counts: false,
            send_files: false,
        }
    }

    /// The machines' own differ, so that a file copied from one never lands in the other.
    pub fn working_folder(&self) -> &Path {
        match (&self.view, &self.role) {
            (Some(view), _) => Path::new(&view.working_folder),
            (None, Role::Guest | Role::Selftest) => Path::new("/run/vm-pmu/guest"),
            (None, Role::EmulatedHost) => Path::new("/run/vm-pmu/host"),
        }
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
