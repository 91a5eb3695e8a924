// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A small VMM: it boots Linux on several vCPUs, with a serial console, the agent's mailbox and
//! virtio-fs.

mod acpi;
mod baseline;
mod boot;
mod config;
mod control;
mod cpuid;
mod devices;
mod layout;
mod linked;
mod pmu;
mod repeatable;
mod respawn;
mod seccomp;
mod snapshot;
mod totals;
mod turn;
mod vcpu;
mod virtio;
mod vm;
mod wait;

use std::fs::File;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub use self::baseline::Baseline;
pub use self::config::Config;
use self::control::Control;
use self::devices::Devices;
use self::linked::Linked;
pub use self::pmu::{Identity, PmuOptions, in_terms_of_options};
use self::seccomp::Filter;
use self::snapshot::{KvmVm, Snapshot};
use self::turn::Turn;
use self::vcpu::Vcpu;
use self::virtio::FileDevice;
use self::vm::Vm;
use self::wait::Woken;
use crate::console::Console;
use crate::exit::{TimedOut, concerns_machine};
use crate::protocol::link::{Link, Target};
use crate::protocol::{Kind, Sink};

/// The guest's agent may not be listening yet, so it is asked to end the command this often.
const ASK_EVERY: Duration = Duration::from_millis(250);

/// Runs a guest until its agent has sent an exit status. `sink` gets the agent's messages, and
/// then the totals, even if the guest failed.
pub fn run(config: Config, sink: &mut dyn Sink) -> Result<()> {
    match (config.respawn_every, &config.turn) {
        (Some(_), None) => respawn::take_turns(config, sink),
        _ => run_here(&config, sink),
    }
}

/// Runs the guest to its end, or to the end of this process's turn.
fn run_here(config: &Config, sink: &mut dyn Sink) -> Result<()> {
    let begun = config.turn.as_ref().map(Turn::begin).transpose();
    let (memory, saved) = begun.context("cannot take over the guest")?.unzip();
    let saved = saved.flatten();

    let vm = Vm::new(config, memory)?;
    let mut vcpus = (0..config.cpus)
        .map(|index| Vcpu::new(&vm, index, config))
        .collect::<Result<Vec<_>>>()
        .context("cannot create a vCPU")?;
    match &saved {
        Some(saved) => restore(&vm, &mut vcpus, saved).context("cannot restore the guest")?,
        None => vcpus[0].enter(boot::load(&vm.memory, config, vcpus[0].tsc_khz()?)?)?,
    }
    let fresh = || vec![FileDevice::default(); Target::SHARES.len() * usize::from(config.shares)];
    let resumed = saved.is_some();
    let (serial, files, mut totals) = saved.map_or_else(
        || (Default::default(), fresh(), Default::default()),
        |saved| (saved.serial, saved.files, saved.totals),
    );
    let link = config.link.as_ref().map(Link::open).transpose();
    let (link, bell) = link.context("cannot open the link")?.unzip();
    let linked = link.map(|link| Linked {
        vm: &vm.fd,
        link,
        files,
    });

    let mut console = Console::new(config.console);
    let devices = Devices::new(&vm, &serial, &mut console, sink, linked)?;
    // The bell may have rung between two turns.
    if resumed {
        devices.ring();
    }
    let mut result = run_vcpus(&mut vcpus, &devices, bell.as_ref(), config);
    let timed_out = config.timeout.filter(|_| devices.has_asked_to_end());
    let (serial, files) = devices.into_state();

    let unfinished = result.is_ok() && !vcpus.iter().any(|vcpu| vcpu.has_finished());
    if let Some(turn) = config.turn.as_ref().filter(|_| unfinished) {
        let states: Result<_> = vcpus.iter_mut().map(Vcpu::save).collect();
        vcpus.iter_mut().for_each(|vcpu| vcpu.add_to(&mut totals));
        totals.respawns += 1;
        return turn.end(&Snapshot {
            vcpus: states.context("cannot save a vCPU")?,
            vm: KvmVm::save(&vm.fd).context("cannot save the VM")?,
            serial,
            files,
            totals,
        });
    }

    if let (Ok(()), Some(timeout)) = (&result, timed_out) {
        result = Err(TimedOut(timeout.limit).into());
    }
    if result.as_ref().is_err_and(concerns_machine) {
        console.show_tail();
    }
    vcpus.iter_mut().for_each(|vcpu| vcpu.add_to(&mut totals));
    let totals = serde_json::to_string_pretty(&totals)? + "\n";
    result.and(sink.send(Kind::Stats, totals.as_bytes()))
}

fn restore(vm: &Vm, vcpus: &mut [Vcpu], saved: &Snapshot) -> Result<()> {
    for (vcpu, (pmu, kvm)) in vcpus.iter_mut().zip(&saved.vcpus) {
        vcpu.restore(pmu, kvm)?;
    }
    saved.vm.restore(&vm.fd)
}

/// Runs each vCPU on a thread, until one of them ends or the time is up.
fn run_vcpus(
    vcpus: &mut [Vcpu],
    devices: &Devices,
    bell: Option<&File>,
    config: &Config,
) -> Result<()> {
    let filter = config.seccomp.then(Filter::new).transpose()?;
    let (control, filter) = (&Control::new()?, filter.as_ref());
    thread::scope(|scope| {
        let mut threads = Vec::new();
        let started = vcpus.iter_mut().enumerate().try_for_each(|(index, vcpu)| {
            let thread = thread::Builder::new().name(format!("vcpu{index}"));
            threads.push(thread.spawn_scoped(scope, move || vcpu.run(devices, control, filter))?);
            Ok(())
        });
        let waited = started.and_then(|()| watch(control, devices, bell, config));
        control.stop_all();
        let results = threads.into_iter().map(|thread| {
            let panicked = |_| anyhow::anyhow!("a vCPU thread panicked");
            thread.join().map_err(panicked)?
        });
        results.fold(waited, Result::and)
    })
}

/// Returns when a vCPU has ended or the turn is over. Meanwhile it passes the bell on, wakes vCPUs
/// to migrate, and enforces the time limit.
fn watch(control: &Control, devices: &Devices, bell: Option<&File>, config: &Config) -> Result<()> {
    let started = Instant::now();
    let earlier = config.turn.as_ref().map(|t| (t.earlier, t.file_bytes));
    let (earlier, earlier_bytes) = earlier.unwrap_or_default();
    loop {
        let age = earlier + started.elapsed();
        let passed = config.timeout.filter(|timeout| age >= timeout.limit);
        let life = match passed {
            None => config.timeout.map(|timeout| timeout.limit - age),
            Some(timeout) => {
                let hard_stop = timeout.hard_stop(earlier_bytes + devices.file_bytes());
                ensure!(age < hard_stop, TimedOut(timeout.limit));
                devices.ask_to_end();
                Some(ASK_EVERY)
            }
        };
        let turn = config
            .respawn_every
            .map(|turn| turn.saturating_sub(started.elapsed()));
        if turn == Some(Duration::ZERO) {
            return Ok(());
        }
        let limit = [life, turn, config.migrate_every].into_iter().flatten();
        match wait::next(control.ended(), bell, limit.min())? {
            Woken::Ended => return Ok(()),
            Woken::Bell => devices.ring(),
            Woken::Time => control.interrupt_all(),
        }
    }
}
