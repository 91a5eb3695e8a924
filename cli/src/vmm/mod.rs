// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A small VMM: it boots Linux on several vCPUs, with a serial console and the agent's mailbox.

mod acpi;
mod boot;
mod cpuid;
mod devices;
mod layout;
mod seccomp;
mod vcpu;
mod vm;
mod wait;

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use self::devices::Devices;
use self::seccomp::Filter;
use self::vcpu::{Control, Vcpu};
use self::vm::Vm;
use crate::channel::{Kind, Sink};
use crate::console::Console;
use crate::exit::OutputClosed;
use crate::pmu::PmuOptions;

/// Everything that defines a guest.
#[derive(Debug, Serialize, Deserialize)]
pub struct Config {
    /// An uncompressed vmlinux.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub kernel_args: String,
    pub cpus: u8,
    /// The size of RAM, in bytes.
    pub memory: u64,
    pub timeout: Option<Duration>,
    /// Whether to show the console as it arrives.
    pub console: bool,
    /// Whether to confine the vCPU threads.
    pub seccomp: bool,
    pub pmu: PmuOptions,
}

/// Runs a guest until its agent has sent an exit status. `sink` gets the agent's messages, and
/// then the totals, even if the guest failed.
pub fn run(config: &Config, sink: &mut dyn Sink) -> Result<()> {
    let vm = Vm::new(config.memory, &config.pmu.config())?;
    let entry = boot::load(&vm.memory, config)?;
    let mut vcpus = (0..config.cpus)
        .map(|index| Vcpu::new(&vm, index, config.cpus, entry))
        .collect::<Result<Vec<_>>>()
        .context("cannot create a vCPU")?;

    let mut console = Console::new(config.console);
    let devices = Devices::new(&vm, &mut console, sink)?;
    let result = run_vcpus(&mut vcpus, &devices, config);
    drop(devices);
    if result.as_ref().is_err_and(|e| !e.is::<OutputClosed>()) {
        console.show_tail();
    }

    let mut stats = vm_pmu::Stats::default();
    vcpus.iter_mut().for_each(|vcpu| stats += vcpu.stats());
    let stats = serde_json::to_string_pretty(&stats)? + "\n";
    result.and(sink.send(Kind::Stats, stats.as_bytes()))
}

/// Runs each vCPU on a thread, until one of them ends or the time is up.
fn run_vcpus(vcpus: &mut [Vcpu], devices: &Devices, config: &Config) -> Result<()> {
    let filter = &config.seccomp.then(Filter::new).transpose()?;
    let control = &Control::new()?;
    thread::scope(|scope| {
        let mut threads = Vec::new();
        let started = vcpus.iter_mut().enumerate().try_for_each(|(index, vcpu)| {
            let thread = thread::Builder::new().name(format!("vcpu{index}"));
            threads.push(
                thread.spawn_scoped(scope, move || vcpu.run(devices, control, filter.as_ref()))?,
            );
            Ok(())
        });
        let waited = started.and_then(|()| wait::until_ended(control.ended(), config.timeout));
        control.stop_all();
        let results = threads.into_iter().map(|thread| {
            let panicked = |_| anyhow::anyhow!("a vCPU thread panicked");
            thread.join().map_err(panicked)?
        });
        results.fold(waited, Result::and)
    })
}
