// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu run`: prepares a guest, and boots it here or in the emulated host.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use vm_pmu::Counters;

use super::host::{Host, HostArgs};
use super::machine::MachineArgs;
use super::values::parse_interval;
use crate::emulated::Rerun;
use crate::exit;
use crate::image::{MIB, kernel_args};
use crate::output::Output;
use crate::protocol::job::{Job, Role};
use crate::protocol::timeout::Timeout;
use crate::protocol::{Encoder, Receiver};
use crate::vmm::{self, PmuOptions};

#[derive(Debug, Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub pmu: PmuOptions,
    /// Write the PMU's totals to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    pub stats: Option<PathBuf>,
    /// Keep the kernel's default sysctls, under which slow samples make it throttle perf
    #[arg(long)]
    pub default_sysctls: bool,
    /// Under exact, keep the host's instruction set and caches, and address randomisation
    #[arg(long)]
    pub no_repeatable: bool,
    /// Offer only what the host in FILE, the output of `probe --json`, can back too (repeatable)
    #[arg(long, value_name = "FILE")]
    pub baseline: Vec<PathBuf>,
    /// Save each vCPU's PMU and restore it into a new one, this often
    #[arg(long, value_name = "MS", value_parser = parse_interval)]
    pub migrate_every: Option<Duration>,
    /// Save the whole guest and restore it in a new process and VM, this often
    #[arg(long, value_name = "MS", value_parser = parse_interval, conflicts_with = "replay")]
    pub respawn_every: Option<Duration>,
    /// Run the vCPU threads without their seccomp filter
    #[arg(long)]
    pub no_seccomp: bool,
    #[command(flatten)]
    pub host: HostArgs,
    #[command(flatten)]
    pub machine: MachineArgs,
}

/// Runs a command in a guest and returns its exit status.
pub fn run(args: RunArgs) -> Result<u8> {
    let machine = &args.machine;
    let baseline = vmm::Baseline::of_pool(&args.baseline, args.pmu.counters, machine.timeout)?;
    let host = args.host.choose();

    let mut job = Job::new(Role::Guest, machine.command.clone());
    job.date = std::time::UNIX_EPOCH.elapsed().ok();
    job.send_files = machine.out.is_some();
    if !args.default_sysctls {
        // Linux answers slow PMIs by throttling, which loses counts.
        let name = "kernel/perf_cpu_time_max_percent";
        job.sysctls.push((name.into(), "0".into()));
    }
    let repeatable = args.pmu.counters == Some(Counters::Exact) && !args.no_repeatable;
    if repeatable {
        job.sysctls
            .push(("kernel/randomize_va_space".into(), "0".into()));
    }
    let (image, _) = machine.image()?;
    let initramfs = image.pack(&job)?;

    let memory = machine.memory_for(initramfs.size(), 512 * MIB)?;
    let mut config = vmm::Config {
        kernel: machine.assets.guest_kernel()?,
        initramfs: initramfs.path(),
        kernel_args: kernel_args::build(host.is_emulated(), machine.console, &machine.append),
        cpus: machine.cpus,
        memory,
        timeout: machine.timeout_for(memory),
        console: machine.console,
        seccomp: !args.no_seccomp,
        repeatable,
        pmu: args.pmu,
        baseline,
        migrate_every: args.migrate_every,
        respawn_every: args.respawn_every,
        turn: None,
    };
    let mut receiver = Receiver::standard(machine.out.as_deref(), args.stats.as_deref())?;

    let ran = match host {
        Host::Kvm => {
            let _backstop = config.timeout.map(Timeout::backstop);
            vmm::run(config, &mut receiver)
        }
        Host::Emulated => {
            config.pmu.config().check()?;
            let mut rerun = Rerun::new(&machine.assets)?;
            rerun.bring_guest(&mut config)?;
            let config = serde_json::to_string(&config)?;
            let status = rerun.run(&["boot", &config], Some(&mut receiver));
            status.and_then(exit::relayed)
        }
    };
    receiver.finish(ran)
}

/// Boots the guest that `config` describes in JSON, and relays its messages on standard output.
pub fn boot(config: &str) -> Result<u8> {
    let config = serde_json::from_str(config).context("cannot parse the guest's configuration")?;
    vmm::run(config, &mut Encoder(Output::Stdout)).map(|()| 0)
}
