// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest test image: `vm-pmu image` writes it, and `vm-pmu selftest` boots it here.

pub mod guest;
mod required;
mod settings;
mod tap;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use serde::{Deserialize, Serialize};
use vm_pmu::{Counters, Offer};

use self::settings::Settings;
use self::tap::Results;
use crate::agent::{Job, Role};
use crate::args::{ImageArgs, MIB, SelftestArgs, least_memory};
use crate::channel::{Encoder, Kind, Receiver, Sink, Stream};
use crate::emulated::Rerun;
use crate::host::{self, Host};
use crate::image::{Image, Initramfs};
use crate::timeout::Timeout;
use crate::{exit, kernel_args, vmm};

/// The most TAP that a guest may send.
const MAX_OUTPUT: usize = 1 << 20;
/// The status after a case has failed.
const CASE_FAILED: u8 = 1;

/// The image's initramfs. It depends on nothing but this executable and its libraries.
fn initramfs() -> Result<Initramfs> {
    let mut job = Job::new(Role::Selftest, Vec::new());
    job.env.clear();
    // Throttling would lose samples.
    job.sysctls = vec![("kernel/perf_cpu_time_max_percent".into(), "0".into())];
    Image::bare()?.pack(&job)
}

/// `vm-pmu image`.
pub fn image(args: &ImageArgs) -> Result<u8> {
    let initramfs = initramfs()?;
    let (kernel, vmlinux) = (args.assets.kernel_image()?, args.assets.guest_kernel()?);
    let bzimage = (kernel != vmlinux).then_some(("bzImage", kernel));
    let files = [("vmlinux", vmlinux), ("initramfs.cpio", initramfs.path())];
    for (name, source) in files.into_iter().chain(bzimage) {
        let path = args.out.join(name);
        install(&source, &args.out, &path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        log::info!("wrote {}", path.display());
    }
    Ok(0)
}

/// Copies a file whole or not at all, even onto itself.
fn install(source: &Path, dir: &Path, path: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    let mut draft = tempfile::Builder::new().make_in(dir, |draft| File::create_new(draft))?;
    io::copy(&mut File::open(source)?, draft.as_file_mut())?;
    draft.persist(path)?;
    Ok(())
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
    let cannot_write = |path: &PathBuf| format!("cannot write to {}", path.display());
    let junit = args.junit.clone();
    if let Some(path) = &junit {
        File::create(path).with_context(|| cannot_write(path))?;
    }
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
    if let Some(path) = &junit {
        let written = File::create(path).and_then(|file| results.write_junit(file));
        written.with_context(|| cannot_write(path))?;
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
    let emulated = host == Host::Emulated || host::is_emulated();
    let mut plan = Plan {
        guest: vmm::Config {
            kernel: args.assets.guest_kernel()?,
            initramfs: initramfs.path(),
            kernel_args: kernel_args::build(emulated, args.console, &args.append),
            cpus: args.cpus,
            memory: least_memory(initramfs.size()) + (64 + 4 * u64::from(args.cpus)) * MIB,
            timeout: Some(Timeout::plain(args.timeout)),
            console: args.console,
            seccomp: true,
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
    let unbuffered = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    boot_plan(serde_json::from_str(plan)?, &mut Encoder(unbuffered))?;
    Ok(0)
}

fn boot_plan(mut plan: Plan, sink: &mut dyn Sink) -> Result<()> {
    let kvm = host::open_kvm()?;
    let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let host = vm_pmu::Host::probe(&kvm)?;
    let offer = host.offer(&cpuid, &plan.guest.pmu.config_on(&host, &cpuid))?;
    let cases = plan.cases.iter().map(|name| guest::case_name(name));
    let settings = Settings {
        exact: offer.counters == Counters::Exact,
        unbacked: offer.unhidden.iter().collect(),
        require: required::cases(offer.model, offer.counters),
        cases: cases.collect::<Result<_>>()?,
        mailbox: true,
    };
    // Ours come first, so that the user's own words win.
    plan.guest.kernel_args = format!("{settings} {}", plan.guest.kernel_args);
    let ran = vmm::run(plan.guest, sink);
    let described = Stream(sink, Kind::Stdout).write_all(describe_host(&offer)?.as_bytes());
    ran.and(described.map_err(Into::into))
}

/// What a bug report needs to say about the host, as TAP comments.
fn describe_host(offer: &Offer) -> Result<String> {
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
            "host kernel: {}, perf_event_paranoid {}",
            setting("/proc/sys/kernel/osrelease").trim(),
            setting("/proc/sys/kernel/perf_event_paranoid").trim()
        ),
        format!("backed: {:?}", offer.features),
    ];
    lines.extend(offer.notes.iter().map(|note| format!("note: {note}")));
    Ok(lines.iter().flat_map(|line| ["# ", line, "\n"]).collect())
}
