// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu run`: prepares a guest, and boots it here or in the emulated host.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use anyhow::{Context, Result};

use crate::agent::{Job, Role};
use crate::args::{MIB, RunArgs};
use crate::channel::{Encoder, Receiver};
use crate::emulated::Rerun;
use crate::host::{self, Host};
use crate::image::Image;
use crate::timeout::Timeout;
use crate::{exit, kernel_args, vmm};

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
    let mut image = Image::new(&machine.assets)?;
    image.add_perf(&machine.assets.perf()?)?;
    for path in &machine.copy {
        image.copy(path)?;
    }
    let initramfs = image.pack(&job)?;

    let emulated = host == Host::Emulated || host::is_emulated();
    let memory = machine.memory_for(initramfs.size(), 512 * MIB)?;
    let mut config = vmm::Config {
        kernel: machine.assets.guest_kernel()?,
        initramfs: initramfs.path(),
        kernel_args: kernel_args::build(emulated, machine.console, &machine.append),
        cpus: machine.cpus,
        memory,
        timeout: machine.timeout_for(memory),
        console: machine.console,
        seccomp: !args.no_seccomp,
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
    let unbuffered = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    vmm::run(config, &mut Encoder(unbuffered)).map(|()| 0)
}
