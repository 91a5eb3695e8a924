// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The init process of the guest and of the emulated host, which is this same executable.
//!
//! It sets up the system, runs one [`Job`] and sends back the results.

mod command;
mod counters;
mod devices;
mod ending;
mod heartbeat;
mod injection;
mod orders;
mod root;
mod streams;
mod system;

use std::io::{self, BufWriter};
use std::{env, fs, process, thread};

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::system::{RebootCommand, reboot};
use rustix::time::{ClockId, clock_settime};

use self::counters::Counters;
use self::root::Root;
use crate::protocol::job::{INIT, JOB_FILE, Job, Role};
use crate::protocol::mailbox::Mailbox;
use crate::protocol::order::{MAX_BYTES, Order, Report};
use crate::protocol::{Encoder, Kind, MAX_PAYLOAD, Sink, Stream, pack};
use crate::{exit, selftest};

const NO_MEMORY: &str = "vm-pmu: the guest ran out of memory, and killed a process; --memory gives it \
    more, and --rw keeps a folder's files out of it\n";

const NO_PMU: &str = "vm-pmu: the guest's kernel found no PMU, so perf has only software events; \
    it needs CONFIG_PERF_EVENTS and the CONFIG_CPU_SUP_* of the model's vendor\n";

const NO_BPF: &str = "vm-pmu: the emulated host's kernel took no BPF program on KVM's tracepoints, \
    so a guest may get an interrupt twice and panic; it needs CONFIG_BPF_EVENTS\n";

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
    system::set_up(&job)?;
    match job.role {
        Role::Guest => {
            let mut mailbox = Mailbox::open()?;
            let status = as_guest(&job, mailbox);
            finish(status, &mut mailbox)
        }
        Role::Selftest => selftest::guest::main(),
        Role::EmulatedHost => {
            system::load_modules(&job)?;
            devices::set_up_kvm()?;
            let port = devices::open_port()?;
            let beats = port.try_clone()?;
            thread::spawn(|| heartbeat::spread(beats).expect("cannot pass on the heartbeat"));
            // Closing the port could drop messages that are still queued.
            let sink = Box::leak(Box::new(Encoder(port)));
            finish(as_emulated_host(&job, sink), sink)
        }
    }
}

/// Sends the command's exit status, or else ours and why.
fn finish(status: Result<u8>, sink: &mut dyn Sink) -> Result<()> {
    if let Err(error) = &status {
        sink.send(Kind::Stderr, format!("vm-pmu: {error:#}\n").as_bytes())?;
    }
    sink.send(Kind::Exit, &[status.unwrap_or(exit::FAILED)])
}

fn as_emulated_host(job: &Job, sink: &mut dyn Sink) -> Result<u8> {
    if injection::exit_after_each().is_err() {
        sink.send(Kind::Stderr, NO_BPF.as_bytes())?;
    }
    env::set_current_dir(job.working_folder())?;
    let (streams, ..) = streams::open(&job.streams, None, None)?;
    let status = command::execute(job, streams, sink, |_| Ok(()))?;
    send_files(job, None, sink).map(|()| status)
}

fn as_guest(job: &Job, mailbox: Mailbox) -> Result<u8> {
    let sink = &mut { mailbox };
    let port = orders::open_serial_port().context("cannot open the serial port")?;
    // Modules load at other addresses in each guest, so theirs would mislead.
    if let Some(Ok(symbols)) = job.send_symbols.then(|| fs::read("/proc/kallsyms")) {
        for piece in symbols.chunks(MAX_BYTES) {
            mailbox.report(&Report::Symbols(piece))?;
        }
    }
    system::load_modules(job)?;
    let root = job.view.as_ref().map(Root::enter).transpose()?;
    let folder = job.working_folder();
    env::set_current_dir(folder).with_context(|| format!("cannot enter {}", folder.display()))?;
    if let Some(view) = &job.view {
        rustix::process::umask(Mode::from_raw_mode(view.umask));
    }
    if !selftest::guest::has_driver("cpu") {
        sink.send(Kind::Stderr, NO_PMU.as_bytes())?;
    }

    // The host stamps the files, and `make` compares that with the guest's clock.
    if let Some(Order::Time(now)) = mailbox.report(&Report::Starting)? {
        clock_settime(ClockId::Realtime, now.try_into()?)?;
    }
    let (streams, inlets, meter) = streams::open(&job.streams, root.as_ref(), Some(mailbox))?;
    let counters = job.send_counts.then(Counters::open).transpose()?;
    let started = |group| orders::serve(port, mailbox, inlets, group);
    let status = command::execute(job, streams, sink, started)?;
    let counts = counters.map(|counters| counters.read()).transpose();

    // What was written through a mapping may still be here.
    rustix::fs::sync();
    if status != 0 && system::ran_out_of_memory() {
        sink.send(Kind::Stderr, NO_MEMORY.as_bytes())?;
    }
    send_files(job, root.as_ref(), sink)?;
    let (read, counts) = (meter.read(), counts?);
    mailbox.report(&Report::Ended { read, counts })?;
    Ok(status)
}

/// Sends what the command has left in its working folder, if that is wanted.
fn send_files(job: &Job, root: Option<&Root>, sink: &mut dyn Sink) -> Result<()> {
    if !job.send_files {
        return Ok(());
    }
    let folder = job.working_folder();
    let folder = root.map_or(Ok(folder.to_owned()), |root| root.changes_in(folder))?;
    let out = BufWriter::with_capacity(MAX_PAYLOAD, Stream(sink, Kind::Files));
    match pack::pack(&folder, out).context("cannot send the working folder")? {
        Some(error) => anyhow::bail!("cannot send every file: {}", error.root_cause()),
        None => Ok(()),
    }
}
