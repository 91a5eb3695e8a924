// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The init process of the test image: runs each case, prints TAP and powers off.

mod cases;
mod claims;
pub mod event;
mod measure;
mod programs;
mod sample;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::system::{RebootCommand, reboot, uname};

use self::cases::Case;
pub use self::cases::{CASES, HostFigures};
pub use self::claims::has_driver;
use self::measure::move_to;
use super::settings::Settings;
use super::skip::{Skip, claimed};
use super::tap::Verdict;
use crate::protocol::mailbox::Mailbox;
use crate::protocol::{Kind, Sink, Stream};

/// The seconds after which a case has hung.
const CASE_LIMIT: u32 = 120;

/// What the kernel logs when a PMU misbehaves.
const COMPLAINTS: [&str; 5] = [
    "WARNING:",
    "BUG:",
    "Oops",
    "unchecked MSR access",
    "NMI received for unknown reason",
];

/// The case called `name`.
pub fn case_name(name: &str) -> Result<&'static str> {
    let names = CASES.map(|(name, _)| name);
    let found = names.into_iter().find(|&known| known == name);
    found.with_context(|| format!("unknown case `{name}`: choose from {}", names.join(", ")))
}

/// Runs the cases and ends the machine.
pub fn main() -> Result<()> {
    // The watchdog would take a counter. Where it cannot run, this is refused.
    let _ = fs::write("/proc/sys/kernel/nmi_watchdog", "0");
    match Settings::parse(&fs::read_to_string("/proc/cmdline")?, case_name) {
        Ok(settings) => {
            let mut mailbox = settings.mailbox.then(Mailbox::open).transpose()?;
            run_cases(&settings, &mut |text| {
                io::stdout().write_all(text.as_bytes())?;
                if let Some(mailbox) = &mut mailbox {
                    Stream(mailbox, Kind::Stdout).write_all(text.as_bytes())?;
                }
                Ok(())
            })?;
            if let Some(mailbox) = &mut mailbox {
                mailbox.send(Kind::Exit, &[0])?;
            }
        }
        Err(error) => println!("Bail out! {error:#}"),
    }
    let _ = rustix::termios::tcdrain(io::stdout());
    // Without ACPI, Linux would only halt. VMMs that lack it end on a reset.
    let has_acpi = fs::exists("/sys/firmware/acpi")?;
    Ok(reboot(match has_acpi {
        true => RebootCommand::PowerOff,
        false => RebootCommand::Restart,
    })?)
}

fn run_cases(settings: &Settings, print: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
    let is_chosen = |name| settings.cases.is_empty() || settings.cases.contains(name);
    let chosen = Vec::from_iter(CASES.iter().filter(|(name, _)| is_chosen(name)));
    let release = uname().release().to_string_lossy().into_owned();
    print(&format!(
        "TAP version 13\n1..{}\n# guest kernel: {release}\n",
        chosen.len()
    ))?;
    let mut log = File::options();
    let log = log.read(true).custom_flags(libc::O_NONBLOCK);
    let mut log = log.open("/dev/kmsg").context("cannot open /dev/kmsg")?;
    // The first case answers for the boot, where other drivers may have warnings of their own.
    let is_ours = |line: &String| !line.contains("WARNING:") || line.contains("arch/x86/events");
    let mut complaint = complaints(&mut log).find(is_ours);

    for (number, &(name, case)) in (1..).zip(chosen) {
        let mut verdict = isolated(|| judge(name, case, settings))?;
        complaint = complaint.or(complaints(&mut log).next());
        if let Some(line) = complaint.take() {
            verdict = Verdict::Fail(format!("the kernel logged: {line}"));
        }
        if let (Verdict::Skip(why), true) = (&verdict, settings.require.contains(&name)) {
            verdict = Verdict::Fail(format!("it is required, but {why}"));
        }
        print(&verdict.to_tap(number, name))?;
    }
    Ok(())
}

fn judge(name: &str, case: Case, settings: &Settings) -> Verdict {
    let result = claimed(name == "driver" || has_driver("cpu"), "any counter")
        .and_then(|()| move_to(0))
        .and_then(|()| case(settings));
    match result {
        Ok(seen) => Verdict::Pass(seen),
        Err(error) if error.is::<Skip>() => Verdict::Skip(error.root_cause().to_string()),
        Err(error) => Verdict::Fail(format!("{error:#}")),
    }
}

/// Runs `case` in a child process, so that a crash or a hang fails that case alone.
fn isolated(case: impl FnOnce() -> Verdict) -> Result<Verdict> {
    let (mut reader, mut writer) = io::pipe()?;
    // SAFETY: This process has one thread.
    let child = match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()).context("cannot fork"),
        0 => {
            // SAFETY: `alarm` touches no memory.
            unsafe { libc::alarm(CASE_LIMIT) };
            // If this fails, so does the case.
            let _ = serde_json::to_vec(&case()).map(|json| writer.write_all(&json));
            // SAFETY: As above. It leaves the parent's buffers alone.
            unsafe { libc::_exit(0) }
        }
        child => Pid::from_raw(child),
    };
    drop(writer);
    let mut json = Vec::new();
    reader.read_to_end(&mut json)?;
    let (_, status) = waitpid(child, WaitOptions::empty())?.context("the case vanished")?;
    Ok(match status.terminating_signal() {
        Some(libc::SIGALRM) => Verdict::Fail(format!("it hung for {CASE_LIMIT} s")),
        Some(signal) => Verdict::Fail(format!("signal {signal} ended it")),
        None => serde_json::from_slice(&json).unwrap_or(Verdict::Fail("it panicked".into())),
    })
}

/// The unread lines of the kernel's log that report a fault.
fn complaints(log: &mut File) -> impl Iterator<Item = String> {
    let mut record = vec![0; 8192];
    let mut lines = Vec::new();
    loop {
        match log.read(&mut record) {
            Ok(len) => lines.push(String::from_utf8_lossy(&record[..len]).into_owned()),
            // Some records were overwritten.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            Err(_) => break,
        }
    }
    let text = |record: String| Some(record.lines().next()?.split_once(';')?.1.to_owned());
    let lines = lines.into_iter().filter_map(text);
    lines.filter(|line| COMPLAINTS.iter().any(|words| line.contains(words)))
}
