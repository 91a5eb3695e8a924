// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu run`: prepares a guest, and boots it here or in the emulated host.

use std::env;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clap::Args;
use vm_pmu::Counters;

use super::host::{Host, HostArgs};
use super::machine::MachineArgs;
use super::values::parse_interval;
use super::view::{self, ViewArgs};
use crate::assets::symbols;
use crate::caller::{self, Caller, KeepSymbols};
use crate::emulated::Rerun;
use crate::image::{self, Image, Initramfs, MIB, kernel_args};
use crate::output::Output;
use crate::protocol::job::{Job, Role};
use crate::protocol::order::Counts;
use crate::protocol::timeout::Timeout;
use crate::protocol::{Encoder, Receiver};
use crate::vmm::{self, PmuOptions};
use crate::{exit, input};

#[derive(Debug, Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub view: ViewArgs,
    #[command(flatten)]
    pub pmu: PmuOptions,
    /// Write the PMU's totals to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    pub stats: Option<PathBuf>,
    /// Keep the kernel's default sysctls, under which it throttles perf and only root may count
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

/// What `count` adds to a run.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub counts: bool,
    /// Whether the command's standard output goes to our standard error.
    pub merged: bool,
}

/// Describes the command and its guest's settings.
fn job(args: &RunArgs, extras: Extras, repeatable: bool) -> Result<Job> {
    let mut job = Job::new(Role::Guest, args.machine.command.clone());
    job.view = args.view.view(&args.machine)?;
    job.streams = caller::streams(extras.merged);
    (job.send_files, job.send_counts) = (args.machine.out.is_some(), extras.counts);
    match job.view {
        Some(_) => job.env = env::vars_os().collect(),
        None => job
            .env
            .extend(env::var_os("TERM").map(|name| ("TERM".into(), name))),
    }
    let mut set = |name: &str, value: &str| job.sysctls.push((name.into(), value.into()));
    if !args.default_sysctls {
        // Linux answers slow PMIs by throttling, which loses counts.
        set("kernel/perf_cpu_time_max_percent", "0");
        // At Debian's level, libraries such as PAPI do not even try.
        set("kernel/perf_event_paranoid", "-1");
    }
    if repeatable {
        set("kernel/randomize_va_space", "0");
    }
    Ok(job)
}

/// Packs the image for `job`. Returns it, and the memory that the guest gets beyond it.
fn pack(machine: &MachineArgs, job: &mut Job) -> Result<(Initramfs, u64)> {
    if job.view.is_none() {
        return Ok((machine.image()?.0.pack(job)?, 512 * MIB));
    }
    let mut image = Image::agent()?;
    image.share_perf(&machine.assets.perf()?, job)?;
    job.modules = image.add_modules(image::MODULES, machine.assets.guest_modules()?);
    Ok((image.pack(job)?, view::spare_memory()))
}

/// Runs a command in a guest. Returns its exit status, and its counts if they were asked for.
pub fn run(args: RunArgs, extras: Extras) -> Result<(u8, Option<Counts>)> {
    let (machine, began) = (&args.machine, SystemTime::now());
    let baseline = vmm::Baseline::of_pool(&args.baseline, args.pmu.counters, machine.timeout)?;
    let host = args.host.choose();
    let repeatable = args.pmu.counters == Some(Counters::Exact) && !args.no_repeatable;
    let mut job = job(&args, extras, repeatable)?;
    let kernel = machine.assets.guest_kernel()?;
    let keep_symbols = symbols::keeper(&kernel).map(|keep| Box::new(keep) as KeepSymbols);
    job.send_symbols = keep_symbols.is_some();
    let (initramfs, spare) = pack(machine, &mut job)?;
    let memory = machine.memory_for(initramfs.size(), spare)?;
    let mut receiver = Receiver::standard(machine.out.as_deref(), args.stats.as_deref())?;
    let caller = Caller::start(&job, keep_symbols)?;

    let writes = job
        .view
        .as_ref()
        .is_some_and(|view| !view.writable.is_empty());
    let mut config = vmm::Config {
        kernel,
        initramfs: initramfs.path(),
        kernel_args: kernel_args::build(host.is_emulated(), machine.console, &machine.append),
        cpus: machine.cpus,
        memory,
        timeout: machine.timeout_for(memory, writes),
        console: machine.console,
        seccomp: !args.no_seccomp,
        repeatable,
        link: Some(caller.ends()),
        shares: job.view.is_some(),
        pmu: args.pmu,
        baseline,
        migrate_every: args.migrate_every,
        respawn_every: args.respawn_every,
        turn: None,
    };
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
    let mut counts = None;
    let status = receiver.finish(caller.finish(ran).map(|counted| counts = counted))?;
    mention_recording(machine, began);
    caller::share_fate(status);
    Ok((status, counts))
}

/// Says how to read a recording that is newer than `began`. This machine's own perf may refuse it,
/// and does not know the guest's kernel.
fn mention_recording(machine: &MachineArgs, began: SystemTime) {
    let folder = machine.out.as_deref().unwrap_or(Path::new(""));
    let entries = Path::new(".")
        .join(folder)
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    let mut paths = entries.map(|entry| folder.join(entry.file_name()));
    let is_new = |path: &PathBuf| {
        path.extension()
            .is_some_and(|extension| extension == "data")
            && path
                .metadata()
                .and_then(|file| file.modified())
                .is_ok_and(|time| time > began)
            && input::head(path).starts_with(b"PERFILE2")
    };
    if let Some(path) = paths.find(is_new) {
        let options = machine.assets.perf_options();
        log::info!("to read the recording here: vm-pmu perf {options}-- report -i {path:?}");
    }
}

/// Boots the guest that `config` describes in JSON, and relays its messages on standard output.
pub fn boot(config: &str) -> Result<u8> {
    let config = serde_json::from_str(config).context("cannot parse the guest's configuration")?;
    vmm::run(config, &mut Encoder(Output::Stdout)).map(|()| 0)
}
