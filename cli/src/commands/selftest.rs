// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu selftest`: boots the guest test image here.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use serde::{Deserialize, Serialize};
use vm_pmu::{Counters, Offer};

use super::host::{Host, HostArgs};
use super::image::initramfs;
use super::values::{cpus, parse_timeout};
use crate::assets::Assets;
use crate::emulated::Rerun;
use crate::exit::{self, CannotWrite};
use crate::host;
use crate::image::{MIB, kernel_args, least_memory};
use crate::output::{self, Output};
use crate::protocol::timeout::Timeout;
use crate::protocol::{Encoder, Kind, Receiver, Sink, Stream};
use crate::selftest::guest::{HostFigures, case_name};
use crate::selftest::required;
use crate::selftest::settings::Settings;
use crate::selftest::tap::Results;
use crate::vmm::{self, PmuOptions};

/// The most TAP that a guest may send.
const MAX_OUTPUT: usize = 1 << 20;
/// The status after a case has failed.
const CASE_FAILED: u8 = 1;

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

/// What the half of `selftest` that runs beside KVM is to do.
#[derive(Serialize, Deserialize)]
struct Plan {
    guest: vmm::Config,
    cases: Vec<String>,
}

/// Prints the guest's TAP, and keeps it.
struct Transcript {
    receiver: Receiver,
    tap: Vec<u8>,
}

impl Sink for Transcript {
    fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        if kind == Kind::Stdout {
            self.tap.extend(payload);
            ensure!(self.tap.len() <= MAX_OUTPUT, "the guest prints too much");
        }
        self.receiver.send(kind, payload)
    }
}

/// `vm-pmu selftest`.
pub fn selftest(args: SelftestArgs) -> Result<u8> {
    let junit = args.junit.as_deref().map(output::create).transpose()?;
    let mut transcript = Transcript {
        receiver: Receiver::standard(None, None)?,
        tap: Vec::new(),
    };
    let ran = run(args, &mut transcript);
    let mut results = Results::parse(&String::from_utf8_lossy(&transcript.tap));
    let ran = ran.and_then(|()| results.check_complete());
    if let Err(error) = &ran {
        results.abort(format!("{error:#}"));
    }
    if let Some(file) = junit {
        results
            .write_junit(file)
            .context(CannotWrite("--junit".into()))?;
    }
    ran?;
    let [passed, skipped, failed] = results.totals();
    let totals = format!("# {passed} passed, {skipped} skipped, {failed} failed\n");
    transcript.send(Kind::Stdout, totals.as_bytes())?;
    Ok(if failed == 0 { 0 } else { CASE_FAILED })
}

fn run(args: SelftestArgs, sink: &mut dyn Sink) -> Result<()> {
    let host = args.host.choose();
    let initramfs = initramfs()?;
    let mut plan = Plan {
        guest: vmm::Config {
            kernel: args.assets.guest_kernel()?,
            initramfs: initramfs.path(),
            kernel_args: kernel_args::build(host.is_emulated(), args.console, &args.append),
            cpus: args.cpus,
            memory: least_memory(initramfs.size()) + (64 + 4 * u64::from(args.cpus)) * MIB,
            timeout: Some(Timeout::plain(args.timeout)),
            console: args.console,
            seccomp: true,
            repeatable: false,
            link: None,
            shares: false,
            pmu: args.pmu,
            baseline: None,
            migrate_every: None,
            respawn_every: None,
            turn: None,
        },
        cases: args.case.into_iter().map(String::from).collect(),
    };
    if host == Host::Kvm {
        let _backstop = Timeout::plain(args.timeout + Duration::from_secs(1)).backstop();
        return boot_plan(plan, sink);
    }
    let mut rerun = Rerun::new(&args.assets)?;
    rerun.bring_guest(&mut plan.guest)?;
    let plan = serde_json::to_string(&plan)?;
    exit::relayed(rerun.run(&["boot-selftest", &plan], Some(sink))?)
}

/// Carries out a [`Plan`] in JSON, and relays the guest's messages on standard output.
pub fn boot(plan: &str) -> Result<u8> {
    boot_plan(serde_json::from_str(plan)?, &mut Encoder(Output::Stdout))?;
    Ok(0)
}

fn boot_plan(mut plan: Plan, sink: &mut dyn Sink) -> Result<()> {
    let kvm = host::open_kvm()?;
    let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let host = vm_pmu::Host::probe(&kvm)?;
    let offer = host.offer(&cpuid, &plan.guest.pmu.config_on(&host, &cpuid))?;
    let cases = plan.cases.iter().map(|name| case_name(name));
    let mut own = HostFigures::default();
    if offer.counters == Counters::Hardware {
        own = HostFigures::measure(|case| {
            plan.cases.is_empty() || plan.cases.iter().any(|c| c == case)
        })?;
    }
    let mut require = required::cases(offer.model, offer.counters, offer.features);
    require.retain(|case| !own.idle_cases.contains(case));
    let settings = Settings {
        exact: offer.counters == Counters::Exact,
        unbacked: offer.unhidden.iter().collect(),
        require,
        host: own.figures,
        cases: cases.collect::<Result<_>>()?,
        mailbox: true,
    };
    // Ours come first, so that the user's own words win.
    plan.guest.kernel_args = format!("{settings} {}", plan.guest.kernel_args);
    let ran = vmm::run(plan.guest, sink);
    let description = describe_host(&offer, host.trap_cost(), own.notes)?;
    let described = Stream(sink, Kind::Stdout).write_all(description.as_bytes());
    ran.and(described.map_err(Into::into))
}

/// What a bug report needs to say about the host, as TAP comments.
fn describe_host(offer: &Offer, trap_cost: Duration, notes: Vec<String>) -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let cpu = |key: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        let found = fields.find(|(name, _)| name.trim() == key);
        found.map_or("?", |(_, value)| value.trim())
    };
    let setting = |path| fs::read_to_string(path).unwrap_or("?".into());
    let model = offer.model.map_or("architectural", |model| model.name());
    let mut lines = vec![
        format!(
            "vm-pmu {}: model {model}, source {}, {} general counters",
            env!("CARGO_PKG_VERSION"),
            offer.counters,
            offer.general_counters
        ),
        format!(
            "host CPU: {} (family {}, model {}, stepping {}, microcode {})",
            cpu("model name"),
            cpu("cpu family"),
            cpu("model"),
            cpu("stepping"),
            cpu("microcode")
        ),
        format!(
            "host kernel: {}, perf_event_paranoid {}, nmi_watchdog {}, {}; a trap takes {trap_cost:.1?}",
            setting("/proc/sys/kernel/osrelease").trim(),
            setting("/proc/sys/kernel/perf_event_paranoid").trim(),
            setting("/proc/sys/kernel/nmi_watchdog").trim(),
            if cpu("flags").contains(" hypervisor") {
                "itself a guest"
            } else {
                "on bare metal"
            }
        ),
        format!("backed: {:?}", offer.features),
    ];
    lines.extend(
        offer
            .missing
            .iter()
            .map(|(feature, why)| format!("no {feature}: {why}")),
    );
    lines.extend(
        offer
            .notes
            .iter()
            .chain(&notes)
            .map(|note| format!("note: {note}")),
    );
    Ok(lines.iter().flat_map(|line| ["# ", line, "\n"]).collect())
}
