// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs the `vm-pmu` command, within limits on time and on parallel guests.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Condvar, LazyLock, Mutex};
use std::time::Duration;
use std::{env, fmt};

use wait_timeout::ChildExt;

use crate::cargo::{build, build_dynamic};
use crate::{read, scratch};

const MAX_GUESTS: usize = 2;
/// Long enough for the first run, which downloads the guest's packages.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// How much of each stream a failure shows.
const SHOWN_LINES: usize = 60;

/// The command under test: `$VM_PMU_BIN`, or else this workspace's, freshly built.
pub fn vm_pmu_path() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        env::var_os("VM_PMU_BIN").map_or_else(|| build("--bin", "vm-pmu"), PathBuf::from)
    });
    &PATH
}

/// The standard output of a host tool, which must succeed.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let output = Output {
        name: format!("{command:?}"),
        status: shell_status(output.status),
        stdout: output.stdout,
        stderr: output.stderr,
    };
    output.success().stdout_text()
}

/// The standard output of a script that runs on the host in `dir`, and must succeed.
#[track_caller]
pub fn shell(dir: &Path, script: &str, args: &[&Path]) -> String {
    let mut sh = Command::new("sh");
    stdout_of(sh.current_dir(dir).args(["-ec", script, "sh"]).args(args))
}

fn shell_status(status: ExitStatus) -> i32 {
    status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap())
}

/// What a command left behind, on the host or in a guest.
pub struct Output {
    /// What ran.
    pub name: String,
    /// The exit status, or 128 plus the fatal signal, as in a shell.
    pub status: i32,
    /// The standard output.
    pub stdout: Vec<u8>,
    /// The standard error.
    pub stderr: Vec<u8>,
}

impl Output {
    /// Reads the streams from the files `stdout` and `stderr` in `dir`.
    pub(crate) fn load(dir: &Path, status: i32) -> Self {
        Self {
            name: dir.display().to_string(),
            status,
            stdout: read(dir.join("stdout")),
            stderr: read(dir.join("stderr")),
        }
    }

    /// Asserts an exit status of zero.
    #[track_caller]
    pub fn success(&self) -> &Self {
        assert!(self.status == 0, "{self}");
        self
    }

    /// The standard output as text.
    pub fn stdout_text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// The standard error as text.
    pub fn stderr_text(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: exit status {}", self.name, self.status)?;
        for (name, text) in [
            ("stdout", self.stdout_text()),
            ("stderr", self.stderr_text()),
        ] {
            writeln!(f, "--- end of {name}")?;
            let hidden = text.lines().count().saturating_sub(SHOWN_LINES);
            for line in text.lines().skip(hidden) {
                writeln!(f, "{line:.300}")?;
            }
        }
        Ok(())
    }
}

/// The right to run a guest. Only two exist at a time.
struct GuestSlot(());

static GUESTS: Mutex<usize> = Mutex::new(0);
static GUEST_ENDED: Condvar = Condvar::new();

impl GuestSlot {
    /// Waits for a free slot.
    fn acquire() -> Self {
        *GUEST_ENDED
            .wait_while(GUESTS.lock().unwrap(), |guests| *guests == MAX_GUESTS)
            .unwrap() += 1;
        Self(())
    }
}

impl Drop for GuestSlot {
    fn drop(&mut self) {
        *GUESTS.lock().unwrap() -= 1;
        GUEST_ENDED.notify_one();
    }
}

/// One invocation of `vm-pmu`, for tests of the command itself.
///
/// It runs in a [`scratch`] folder, where its streams go to the files `stdout` and `stderr`.
pub struct Run {
    command: Command,
    dir: PathBuf,
    timeout: Duration,
}

impl Run {
    /// Prepares a run in the scratch folder `name`, which no other run may share.
    pub fn new(name: &str) -> Self {
        Self::of(vm_pmu_path(), name)
    }

    /// The same, for a run that preloads a library into `vm-pmu`. A musl build is static and would
    /// ignore it, so a glibc build stands in.
    pub fn preloadable(name: &str) -> Self {
        if cfg!(target_env = "musl") {
            Self::of(&build_dynamic("--bin", "vm-pmu"), name)
        } else {
            Self::new(name)
        }
    }

    /// The same, for a shell script that ends by executing `vm-pmu`.
    pub fn shell(name: &str, script: &str) -> Self {
        let mut run = Self::of(Path::new("sh"), name);
        run.args(["-c", script]);
        run
    }

    fn of(program: &Path, name: &str) -> Self {
        let dir = scratch(name);
        let mut command = Command::new(program);
        command
            .current_dir(&dir)
            .stdin(Stdio::null())
            .stdout(File::create(dir.join("stdout")).unwrap())
            .stderr(File::create(dir.join("stderr")).unwrap());
        Self {
            command,
            dir,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// The run's working folder.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Adds arguments.
    pub fn args(&mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Self {
        self.command.args(args);
        self
    }

    /// Sets the time after which the command is killed and the test fails.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = timeout;
        self
    }

    /// The underlying command, for its environment or streams.
    pub fn command(&mut self) -> &mut Command {
        &mut self.command
    }

    /// Runs the command to its end.
    #[track_caller]
    pub fn output(&mut self) -> Output {
        self.output_with(|_| ())
    }

    /// Runs the command to its end, and calls `meanwhile` once it has started.
    #[track_caller]
    pub fn output_with(&mut self, meanwhile: impl FnOnce(&mut Child)) -> Output {
        let _slot = GuestSlot::acquire();
        let mut child = KillOnDrop(self.command.spawn().unwrap());
        // The child alone is to hold its streams.
        (self.command.stdin(Stdio::null()).stdout(Stdio::null())).stderr(Stdio::null());
        meanwhile(&mut child.0);
        match child.0.wait_timeout(self.timeout).unwrap() {
            Some(status) => Output::load(&self.dir, shell_status(status)),
            None => panic!(
                "killed after {:?}: {}",
                self.timeout,
                Output::load(&self.dir, 128 + libc::SIGKILL)
            ),
        }
    }
}

/// Keeps a failed test from leaving its guest behind.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        // Both do nothing once the child has been waited for.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
