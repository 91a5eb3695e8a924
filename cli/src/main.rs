// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `vm-pmu` command: boots a Linux guest whose PMU lives in userspace, and runs a command in it.

mod agent;
mod args;
mod assets;
mod channel;
mod console;
mod emulated;
mod ending;
mod exit;
mod host;
mod image;
mod input;
mod kernel_args;
mod output;
mod pmu;
mod probe;
mod run;
mod selftest;
mod timeout;
mod vmm;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::args::{Cli, Subcommand};
use crate::output::Output;

/// The environment variable that filters log lines, in `env_logger`'s syntax.
const LOG_VARIABLE: &str = "VM_PMU_LOG";

fn main() -> ExitCode {
    if agent::is_init() {
        agent::main();
    }
    env_logger::Builder::from_env(env_logger::Env::new().filter_or(LOG_VARIABLE, "info"))
        .format(|out, record| {
            let message = pmu::in_terms_of_options(record.args().to_string());
            writeln!(out, "vm-pmu: {message}")
        })
        .target(env_logger::Target::Pipe(Box::new(Output::Stderr)))
        .init();
    ExitCode::from(dispatch(Cli::parse()).unwrap_or_else(|error| exit::report(&error)))
}

/// Runs a subcommand and returns its exit status.
fn dispatch(cli: Cli) -> Result<u8> {
    match cli.subcommand {
        Subcommand::Probe(args) => probe::probe(&args),
        Subcommand::Run(args) => run::run(args),
        Subcommand::Image(args) => selftest::image(&args),
        Subcommand::Selftest(args) => selftest::selftest(args),
        Subcommand::BootSelftest { plan } => selftest::boot(&plan),
        Subcommand::Emulate(args) => emulated::emulate(&args),
        Subcommand::Perf { assets, args } => {
            let error = assets.perf()?.command().args(args).exec();
            Err(error).context("cannot start perf")
        }
        Subcommand::Qemu { assets, args } => {
            let error = emulated::qemu_command(&assets.qemu()?).args(args).exec();
            Err(error).context("cannot start QEMU")
        }
        Subcommand::Boot { config } => run::boot(&config),
    }
}
