// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The command line.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::TypedValueParser;
use clap::{Args, Parser};

use crate::assets::Assets;
use crate::host::HostArgs;
use crate::pmu::PmuOptions;
use crate::probe::ProbeArgs;
use crate::selftest::guest::case_name;
use crate::timeout::Timeout;

/// One mebibyte.
pub const MIB: u64 = 1 << 20;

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
    /// Boot a guest, run CMD in it and exit with its status
    #[command(after_help = STATUS_HELP)]
    Run(RunArgs),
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
    /// Run the guest's perf here, for instance on a perf.data that --out brought back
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

const SELFTEST_HELP: &str = "The exit status is 0, or 1 if a case failed, 124 after a timeout and \
    125 if vm-pmu or the machine failed.";

#[derive(Debug, Args)]
pub struct ImageArgs {
    /// The folder for vmlinux, bzImage and initramfs.cpio
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    #[command(flatten)]
    pub assets: Assets,
}

#[derive(Debug, Args)]
pub struct SelftestArgs {
    #[command(flatten)]
    pub pmu: PmuOptions,
    /// Run only these cases (repeatable, or separated by commas)
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = case_name)]
    pub case: Vec<&'static str>,
    /// Also write the results to FILE, as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Number of CPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = cpus())]
    pub cpus: u8,
    /// Stop the guest this long after it starts to boot
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_timeout)]
    pub timeout: Duration,
    /// Add to the kernel's command line (repeatable)
    #[arg(long, value_name = "ARGS")]
    pub append: Vec<String>,
    /// Show the kernel's console on standard error
    #[arg(long)]
    pub console: bool,
    #[command(flatten)]
    pub host: HostArgs,
    #[command(flatten)]
    pub assets: Assets,
}

/// What `run` and `emulate` have in common.
#[derive(Debug, Args)]
pub struct MachineArgs {
    /// Put a file or folder, with the libraries it needs, at the same path inside (repeatable)
    #[arg(long, value_name = "PATH")]
    pub copy: Vec<PathBuf>,
    /// Receive the files that CMD leaves in its working folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Number of CPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = cpus())]
    pub cpus: u8,
    /// Memory, such as 512M or 2G [default: room for the files, plus 512M (run) or 2G (emulate)]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub memory: Option<u64>,
    /// End CMD this long after the machine starts to boot. --out still gets its files
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,
    /// Add to the kernel's command line (repeatable)
    #[arg(long, value_name = "ARGS")]
    pub append: Vec<String>,
    /// Show the kernel's console on standard error
    #[arg(long)]
    pub console: bool,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub assets: Assets,
}

impl MachineArgs {
    /// The memory of a machine whose initramfs has `image` bytes. The default leaves `spare` bytes.
    pub fn memory_for(&self, image: u64, spare: u64) -> Result<u64> {
        let least = least_memory(image);
        let memory = self.memory.unwrap_or(least + spare);
        ensure!(
            memory >= least,
            "the kernel and {}M of files need --memory {}M or more",
            image / MIB,
            least / MIB
        );
        Ok(memory)
    }

    /// The time limit of a machine with this much memory.
    pub fn timeout_for(&self, memory: u64) -> Option<Timeout> {
        let files = self.out.is_some().then_some(memory);
        self.timeout.map(|limit| Timeout { limit, files })
    }
}

/// The memory that Linux needs to unpack an initramfs of `image` bytes. It holds the archive and
/// the files at once, and lets the files fill half of what the archive leaves.
pub fn least_memory(image: u64) -> u64 {
    (3 * image + 160 * MIB).next_multiple_of(2 * MIB)
}

fn cpus() -> impl TypedValueParser<Value = u8> {
    clap::value_parser!(u8).range(1..=64)
}

fn parse_memory(text: &str) -> Result<u64> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text)?;
    ensure!(
        (MIB..=1 << 40).contains(&bytes),
        "expected a size with a unit, such as 512M or 2G, of at most 1T"
    );
    Ok(bytes.next_multiple_of(2 * MIB))
}

fn parse_timeout(text: &str) -> Result<Duration> {
    let seconds: f64 = text.parse()?;
    ensure!(
        (1e-3..=1e9).contains(&seconds),
        "expected from 0.001 to 1000000000 seconds"
    );
    Ok(Duration::from_secs_f64(seconds))
}

fn parse_interval(text: &str) -> Result<Duration> {
    let milliseconds = text.parse::<NonZeroU32>().ok();
    let milliseconds = milliseconds.context("expected a whole number of milliseconds, from 1")?;
    Ok(Duration::from_millis(milliseconds.get().into()))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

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
