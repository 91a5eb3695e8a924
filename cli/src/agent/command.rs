// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs the job's command.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions, wait};

use super::ending;
use super::streams::Streams;
use crate::exit;
use crate::protocol::job::Job;
use crate::protocol::{Kind, MAX_PAYLOAD, Sink, Stream};

/// Runs the command, forwards its output and returns its exit status. `started` gets its process group.
pub fn execute(
    job: &Job,
    streams: Streams,
    sink: &mut dyn Sink,
    started: impl FnOnce(Pid) -> Result<()>,
) -> Result<u8> {
    let (program, args) = job.command.split_first().context("no command")?;
    let [stdin, stdout, stderr] = streams.stdio;
    let mut command = Command::new(program);
    command
        .args(args)
        .env_clear()
        .envs(job.env.iter().cloned())
        .process_group(0)
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr);
    if streams.interactive {
        // SAFETY: The function makes only system calls.
        unsafe { command.pre_exec(take_foreground) };
    }
    let spawned = command.spawn();
    // It holds the command's ends of the streams.
    drop(command);
    let child = match spawned {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            let (status, line) = explain(Path::new(program), &error, job.view.is_some());
            io::Write::write_all(&mut Stream(sink, Kind::Stderr), line.as_bytes())?;
            return Ok(status);
        }
    };
    started(child)?;

    // The time may have run out during the boot.
    if ending::has_begun() {
        ending::signal_all(libc::SIGTERM);
    }

    let sink = &Mutex::new(sink);
    thread::scope(|scope| {
        let pump = |(stream, kind)| scope.spawn(move || forward(stream, kind, sink));
        let pumps = Vec::from_iter(streams.outputs.into_iter().map(pump));
        let status = reap_until(child)?;
        // What a shell started may still be finishing its files when a signal has ended that shell.
        if status.signal().is_some() {
            ending::begin();
        }
        while ending::has_begun() && wait(WaitOptions::empty()).is_ok() {}
        // Processes left in the background would keep the streams open.
        ending::signal_all(libc::SIGKILL);
        for pump in pumps {
            pump.join().expect("forwarding does not panic")?;
        }
        let signalled = status.signal().map(exit::signalled);
        Ok(signalled.unwrap_or(status.code().unwrap_or_default() as u8))
    })
}

/// Gives the terminal on standard input to this process's group.
fn take_foreground() -> io::Result<()> {
    // SAFETY: None of these touches memory.
    unsafe {
        libc::signal(libc::SIGTTOU, libc::SIG_IGN);
        libc::tcsetpgrp(libc::STDIN_FILENO, libc::getpid());
        libc::signal(libc::SIGTTOU, libc::SIG_DFL);
    }
    Ok(())
}

/// The exit status and the message for a program that did not start.
fn explain(program: &Path, error: &io::Error, sees_host: bool) -> (u8, String) {
    let is_path = program.components().count() > 1;
    let (status, cause) = match error.kind() {
        io::ErrorKind::NotFound if is_path && program.exists() => (
            exit::NOT_EXECUTABLE,
            "its interpreter is missing, or its #! line ends in a carriage return".into(),
        ),
        io::ErrorKind::NotFound if sees_host => (exit::NOT_FOUND, "not found".into()),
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
        let len = match pipe.read(&mut buffer) {
            Ok(0) => return Ok(()),
            // A terminal ends so.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => return Ok(()),
            result => result?,
        };
        let mut sink = sink.lock().expect("forwarding does not panic");
        sink.send(kind, &buffer[..len])?;
    }
}

/// Reaps orphans until `child` ends.
fn reap_until(child: Pid) -> Result<ExitStatus> {
    loop {
        if let Some((pid, status)) = wait(WaitOptions::empty())?
            && pid == child
        {
            return Ok(ExitStatus::from_raw(status.as_raw()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::env;

    use super::*;

    #[test]
    fn a_missing_interpreter_is_told_from_a_missing_program() {
        let not_found = io::ErrorKind::NotFound.into();
        let (status, line) = explain(Path::new("./prog"), &not_found, false);
        assert_eq!((status, line.contains("--copy")), (127, true));
        let (status, line) = explain(&env::current_exe().unwrap(), &not_found, false);
        assert_eq!((status, line.contains("interpreter")), (126, true));
    }
}
