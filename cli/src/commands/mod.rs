// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The command line. Each subcommand has a file with its options, and only joins the other parts.

mod count;
mod emulate;
mod host;
mod image;
mod machine;
mod probe;
mod run;
mod selftest;
mod values;
mod view;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use clap::Parser;

use self::count::CountArgs;
use self::image::ImageArgs;
use self::machine::MachineArgs;
use self::probe::ProbeArgs;
use self::run::RunArgs;
use self::selftest::SelftestArgs;
use crate::assets::{Assets, symbols};
use crate::emulated;

/// Runs perf in a KVM guest whose PMU lives in userspace.
#[derive(Debug, Parser)]
#[command(name = "vm-pmu", version)]
pub struct Cli {
    #[command(subcommand)]
    pub subcommand: Subcommand,
}

#[derive(Debug, clap::Subcommand)]
pub enum Subcommand {
    /// Say what this host can back, and why not the rest
    Probe(ProbeArgs),
    /// Run CMD in a guest, with this machine's files, and exit with its status
    #[command(after_help = STATUS_HELP)]
    Run(RunArgs),
    /// Count CMD's instructions and branches exactly
    #[command(after_help = COUNT_HELP, mut_arg("counters", |arg| arg.hide(true)))]
    Count(CountArgs),
    /// Write the guest test image, for another VMM to boot
    Image(ImageArgs),
    /// Boot the guest test image here and print its results as TAP
    #[command(after_help = SELFTEST_HELP)]
    Selftest(SelftestArgs),
    /// Run CMD in the emulated host, which has /dev/kvm and vm-pmu
    ///
    /// CMD runs as root. `su user -c CMD` runs it as an ordinary user in group kvm.
    #[command(after_help = STATUS_HELP)]
    Emulate(MachineArgs),
    /// Run the guest's perf here, with its kernel's symbols, to read a recording
    Perf {
        #[command(flatten)]
        assets: Assets,
        /// Arguments for perf
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run the emulated host's QEMU here, for instance on what `image` wrote
    Qemu {
        #[command(flatten)]
        assets: Assets,
        /// Arguments for QEMU
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// The half of `run` that runs in the emulated host
    #[command(hide = true)]
    Boot { config: String },
    /// The same for `selftest`
    #[command(hide = true)]
    BootSelftest { plan: String },
}

const STATUS_HELP: &str = "The exit status is CMD's, or 124 after a timeout, 125 if vm-pmu or the \
    machine failed, 126 if CMD cannot be executed and 127 if it does not exist.";

const COUNT_HELP: &str = "The exit status is that of `run`, or 1 if a count has grown too much.";

const SELFTEST_HELP: &str = "The exit status is 0, or 1 if a case failed, 124 after a timeout and \
    125 if vm-pmu or the machine failed.";

/// Runs a subcommand and returns its exit status.
pub fn dispatch(cli: Cli) -> Result<u8> {
    match cli.subcommand {
        Subcommand::Probe(args) => probe::probe(&args),
        Subcommand::Run(args) => run::run(args, Default::default()).map(|(status, _)| status),
        Subcommand::Count(args) => count::count(args),
        Subcommand::Image(args) => image::image(&args),
        Subcommand::Selftest(args) => selftest::selftest(args),
        Subcommand::BootSelftest { plan } => selftest::boot(&plan),
        Subcommand::Emulate(args) => emulate::emulate(&args),
        Subcommand::Perf { assets, args } => {
            if let Err(error) = symbols::show_to_perf() {
                log::warn!(
                    "perf will lack the guests' kernel symbols, which go in ~/.debug: {error:#}"
                );
            }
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

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::values::parse_memory;
    use super::*;
    use crate::image::MIB;

    fn emulate(args: &[&str]) -> Result<MachineArgs, clap::Error> {
        match Cli::try_parse_from([&["vm-pmu", "emulate"], args].concat())?.subcommand {
            Subcommand::Emulate(args) => Ok(args),
            other => panic!("parsed as {other:?}"),
        }
    }

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn options_after_the_command_are_its_own() {
        for args in [&["--", "ls", "--out", "x"][..], &["ls", "--out", "x"]] {
            let args = emulate(args).unwrap();
            assert_eq!(args.command, ["ls", "--out", "x"]);
            assert_eq!(args.out, None);
        }
    }

    #[test]
    fn sizes_are_binary_however_they_are_spelt() {
        for text in ["2G", "2g", "2GB", "2GiB", "2 G", "2048M"] {
            assert_eq!(parse_memory(text).unwrap(), 2 << 30, "{text}");
        }
    }

    #[test]
    fn values_out_of_range_are_refused() {
        for option in [
            "--memory=512",
            "--memory=2T",
            "--memory=much",
            "--cpus=0",
            "--cpus=65",
            "--timeout=0",
            "--timeout=-1",
            "--timeout=nan",
            "--timeout=inf",
            "--typo",
        ] {
            assert!(emulate(&[option, "true"]).is_err(), "{option}");
        }
    }

    #[test]
    fn memory_must_hold_the_files() {
        let image = 400 * MIB;
        let default = emulate(&["true"]).unwrap().memory_for(image, 0).unwrap();
        assert!(default > 2 * image);
        let small = emulate(&["--memory=512M", "true"]).unwrap();
        let error = small.memory_for(image, 0).unwrap_err().to_string();
        assert!(
            error.contains(&format!("--memory {}M", default / MIB)),
            "{error}"
        );
    }
}
