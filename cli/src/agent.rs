// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The init process of the guest and of the emulated host, which is this same executable.
//!
//! It sets up the system, runs one [`Job`] and sends back the results.

use std::ffi::{CStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, mount, mount_remount};
use rustix::process::{Pid, WaitOptions, wait};
use rustix::system::{RebootCommand, finit_module, reboot, sethostname};
use serde::{Deserialize, Serialize};

use crate::channel::mailbox::Mailbox;
use crate::channel::{Encoder, Kind, MAX_PAYLOAD, Sink, Stream, pack};
use crate::emulated::{heartbeat, injection};
use crate::{ending, exit, selftest};

/// The name under which the kernel starts the agent.
pub const INIT: &str = "/init";
/// Where the agent finds its job, in JSON.
pub const JOB_FILE: &str = "/run/vm-pmu/job.json";
/// The command's `PATH`.
pub const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
/// The ID of group `kvm`.
pub const KVM_GROUP: u32 = 993;

/// The emulated host's virtio serial port.
const PORT: &str = "/dev/vport0p1";

const NO_PMU: &str = "vm-pmu: the guest's kernel found no PMU, so perf has only software events; \
    it needs CONFIG_PERF_EVENTS and the CONFIG_CPU_SUP_* of the model's vendor\n";

const NO_BPF: &str = "vm-pmu: the emulated host's kernel took no BPF program on KVM's tracepoints, \
    so a guest may get an interrupt twice and panic; it needs CONFIG_BPF_EVENTS\n";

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
        for name in ["LD_LIBRARY_PATH", crate::LOG_VARIABLE] {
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
    fn working_folder(&self) -> &'static Path {
        Path::new(match self.role {
            Role::Guest | Role::Selftest => "/run/vm-pmu/guest",
            Role::EmulatedHost { .. } => "/run/vm-pmu/host",
        })
    }
}

/// Whether a kernel started this process as its init.
pub fn is_init() -> bool {
    process::id() == 1 && env::args_os().next().is_some_and(|name| name == INIT)
}

/// Runs the job. Whoever runs the machine stops it when the exit status arrives.
pub fn main() -> ! {
    if let Err(error) = serve() {
        eprintln!("vm-pmu: {error:#}");
        let _ = rustix::termios::tcdrain(io::stderr());
        let _ = reboot(RebootCommand::Restart);
    }
    loop {
        thread::park();
    }
}

fn serve() -> Result<()> {
    let job = fs::read(JOB_FILE).context("the initramfs is cut short; try more --memory")?;
    let job: Job = serde_json::from_slice(&job)?;
    set_up(&job)?;
    let sink: &mut dyn Sink = match &job.role {
        Role::Guest => {
            if job.send_files {
                ending::end_when(ending::asked_on_serial_port);
            }
            Box::leak(Box::new(Mailbox::open()?))
        }
        Role::Selftest => return selftest::guest::main(),
        Role::EmulatedHost { modules } => {
            load_kvm(modules)?;
            let port = open_port()?;
            let beats = port.try_clone()?;
            let (ask, asked) = mpsc::channel();
            thread::spawn(|| heartbeat::spread(beats, ask).expect("cannot pass on the heartbeat"));
            ending::end_when(move || asked.recv().is_ok());
            // Closing the port could drop messages that are still queued.
            Box::leak(Box::new(Encoder(port)))
        }
    };
    if matches!(job.role, Role::Guest) && !selftest::guest::has_driver("cpu") {
        sink.send(Kind::Stderr, NO_PMU.as_bytes())?;
    }
    if matches!(job.role, Role::EmulatedHost { .. }) && injection::exit_after_each().is_err() {
        sink.send(Kind::Stderr, NO_BPF.as_bytes())?;
    }
    let mut status = execute(&job, sink)?;
    if job.send_files {
        let out = BufWriter::with_capacity(MAX_PAYLOAD, Stream(sink, Kind::Files));
        let packed = pack::pack(job.working_folder(), out);
        if let Some(error) = packed.context("cannot send the working folder")? {
            let line = format!("vm-pmu: cannot send every file: {}\n", error.root_cause());
            sink.send(Kind::Stderr, line.as_bytes())?;
            status = exit::FAILED;
        }
    }
    sink.send(Kind::Exit, &[status])
}

fn set_up(job: &Job) -> Result<()> {
    let mount_at = |kind: &str, path: &str| {
        fs::create_dir_all(path)
            .and_then(|()| Ok(mount(kind, path, kind, MountFlags::empty(), None::<&CStr>)?))
            .with_context(|| format!("cannot mount {path}"))
    };
    mount_at("proc", "/proc")?;
    mount_at("sysfs", "/sys")?;
    mount_at("devtmpfs", "/dev")?;
    // A kernel may lack any of these, and most commands need none.
    let _ = mount_at("tmpfs", "/dev/shm");
    let _ = mount_at("devpts", "/dev/pts");
    let _ = mount_at("debugfs", "/sys/kernel/debug");
    let _ = mount_at("tracefs", "/sys/kernel/tracing");
    let _ = mount_remount("/", MountFlags::empty(), "size=90%");
    let _ = Command::new("/bin/busybox")
        .args(["ip", "link", "set", "lo", "up"])
        .status();

    for (name, target) in [("fd", ""), ("stdin", "0"), ("stdout", "1"), ("stderr", "2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd/{target}"), format!("/dev/{name}"))?;
    }
    sethostname(b"vm-pmu")?;
    if let Some(date) = job.date {
        rustix::time::clock_settime(rustix::time::ClockId::Realtime, date.try_into()?)?;
    }
    for (name, value) in &job.sysctls {
        // A kernel without perf events has none of their sysctls, and perf will say so.
        match fs::write(Path::new("/proc/sys").join(name), value) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result.with_context(|| format!("cannot set {name}"))?,
        }
    }
    fs::create_dir_all(job.working_folder())?;
    for dir in [job.working_folder(), Path::new("/tmp")] {
        fs::set_permissions(dir, Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

fn load_kvm(modules: &[PathBuf]) -> Result<()> {
    for module in modules {
        finit_module(File::open(module)?, c"", 0)
            .with_context(|| format!("cannot load {}", module.display()))?;
    }
    // Polling in an idle vCPU would burn the real host's time.
    fs::write("/sys/module/kvm/parameters/halt_poll_ns", "0").context("the kernel lacks KVM")?;
    // A guest in shared memory would otherwise fault it in by small pages after each respawn.
    let _ = fs::write(
        "/sys/kernel/mm/transparent_hugepage/shmem_enabled",
        "advise",
    );
    chown("/dev/kvm", None, Some(KVM_GROUP))?;
    Ok(fs::set_permissions(
        "/dev/kvm",
        Permissions::from_mode(0o660),
    )?)
}

/// The driver adds the port some time after it finds the device.
fn open_port() -> Result<File> {
    for _ in 0..1000 {
        match File::options().read(true).write(true).open(PORT) {
            Ok(port) => return Ok(port),
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
    bail!("cannot open {PORT}; the kernel needs virtio PCI and console built in")
}

/// Runs the command, forwards its output and returns its exit status.
fn execute(job: &Job, sink: &mut dyn Sink) -> Result<u8> {
    let (program, args) = job.command.split_first().context("no command")?;
    let (stdout, their_stdout) = stdout_pair()?;
    let spawned = Command::new(program)
        .args(args)
        .env_clear()
        .envs(job.env.iter().cloned())
        .current_dir(job.working_folder())
        .stdin(Stdio::null())
        .stdout(their_stdout)
        .stderr(Stdio::piped())
        .spawn();
    let mut child = match spawned {
        Ok(child) => child,
        Err(error) => {
            let (status, line) = explain(Path::new(program), &error);
            io::Write::write_all(&mut Stream(sink, Kind::Stderr), line.as_bytes())?;
            return Ok(status);
        }
    };

    let stderr = child.stderr.take().context("no pipe")?;
    let sink = Mutex::new(sink);
    thread::scope(|scope| {
        let pumps = [
            scope.spawn(|| forward(stdout, Kind::Stdout, &sink)),
            scope.spawn(|| forward(stderr, Kind::Stderr, &sink)),
        ];
        let status = reap_until(Pid::from_child(&child));
        // What a shell started may still be finishing its files.
        while ending::has_begun() && wait(WaitOptions::empty()).is_ok() {}
        // Processes left in the background would keep the pipes open.
        ending::signal_all(libc::SIGKILL);
        for pump in pumps {
            pump.join().expect("forwarding does not panic")?;
        }
        status
    })
}

/// Our end and the command's end of its standard output. It is not a pipe, because `perf record`
/// would then write its data there and not to perf.data.
fn stdout_pair() -> io::Result<(UnixStream, OwnedFd)> {
    UnixStream::pair().map(|(ours, theirs)| (ours, theirs.into()))
}

/// The exit status and the message for a program that did not start.
fn explain(program: &Path, error: &io::Error) -> (u8, String) {
    let (status, cause) = match error.kind() {
        io::ErrorKind::NotFound if program.is_absolute() && program.exists() => (
            exit::NOT_EXECUTABLE,
            "its interpreter is missing, or its #! line ends in a carriage return".into(),
        ),
        io::ErrorKind::NotFound => (
            exit::NOT_FOUND,
            "not found; bring it in with --copy, and name it by its absolute path".into(),
        ),
        _ => (exit::NOT_EXECUTABLE, error.to_string()),
    };
    (status, format!("vm-pmu: cannot run {program:?}: {cause}\n"))
}

fn forward(mut pipe: impl Read, kind: Kind, sink: &Mutex<&mut dyn Sink>) -> Result<()> {
    let mut buffer = vec![0; MAX_PAYLOAD];
    loop {
        let len = pipe.read(&mut buffer)?;
        if len == 0 {
            return Ok(());
        }
        let mut sink = sink.lock().expect("forwarding does not panic");
        sink.send(kind, &buffer[..len])?;
    }
}

/// Reaps orphans until `child` ends, and returns its status as a shell would.
fn reap_until(child: Pid) -> Result<u8> {
    loop {
        if let Some((pid, status)) = wait(WaitOptions::empty())?
            && pid == child
        {
            let status = ExitStatus::from_raw(status.as_raw());
            let signalled = status.signal().map(exit::signalled);
            return Ok(signalled.unwrap_or(status.code().unwrap_or_default() as u8));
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

    #[test]
    fn a_missing_interpreter_is_told_from_a_missing_program() {
        let not_found = io::ErrorKind::NotFound.into();
        let (status, line) = explain(Path::new("./prog"), &not_found);
        assert_eq!((status, line.contains("--copy")), (127, true));
        let (status, line) = explain(&env::current_exe().unwrap(), &not_found);
        assert_eq!((status, line.contains("interpreter")), (126, true));
    }

    #[test]
    fn standard_output_is_not_a_pipe() {
        use std::os::unix::fs::FileTypeExt;
        let (_, theirs) = stdout_pair().unwrap();
        assert!(!File::from(theirs).metadata().unwrap().file_type().is_fifo());
    }
}
