// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The init process of the guest and of the emulated host, which is this same executable.
//!
//! It sets up the system, runs one [`Job`] and sends back the results.

mod command;
mod devices;
mod ending;
mod heartbeat;
mod injection;
mod system;

use std::io::{self, BufWriter};
use std::sync::mpsc;
use std::{env, fs, process, thread};

use anyhow::{Context, Result};
use rustix::system::{RebootCommand, reboot};

use crate::protocol::job::{INIT, JOB_FILE, Job, Role};
use crate::protocol::mailbox::Mailbox;
use crate::protocol::{Encoder, Kind, MAX_PAYLOAD, Sink, Stream, pack};
use crate::{exit, selftest};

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
    let sink: &mut dyn Sink = match &job.role {
        Role::Guest => {
            if job.send_files {
                ending::end_when(ending::asked_on_serial_port);
            }
            Box::leak(Box::new(Mailbox::open()?))
        }
        Role::Selftest => return selftest::guest::main(),
        Role::EmulatedHost { modules } => {
            devices::load_kvm(modules)?;
            let port = devices::open_port()?;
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
    let mut status = command::execute(&job, sink)?;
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
