// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs the job's command.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions, wait};

use super::ending;
use crate::exit;
use crate::protocol::job::Job;
use crate::protocol::{Kind, MAX_PAYLOAD, Sink, Stream};

/// Runs the command, forwards its output and returns its exit status.
pub fn execute(job: &Job, sink: &mut dyn Sink) -> Result<u8> {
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

    // The time may have run out during the boot.
    if ending::has_begun() {
        ending::signal_all(libc::SIGTERM);
    }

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
    use std::env;
    use std::fs::File;

    use super::*;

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
