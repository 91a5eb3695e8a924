// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What kind of processor the host has, and how its kernel names the core PMUs.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use perf_event_open_sys::bindings::PERF_TYPE_RAW;

use super::cores::Core;
use crate::device::{CpuidLeaf, identity_of};
use crate::spec::generation::Generation;
use crate::spec::identity::{Identity, Vendor};
use crate::sys;

/// The host's processor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Machine {
    pub(crate) identity: Identity,
    /// The `perf_event_attr::type` of each kind of core. A hybrid processor has several.
    pub(super) pmus: Vec<u32>,
}

impl Machine {
    /// Asks the sysfs at `sys`, or the processor itself in a jail that has none.
    pub(super) fn find(sys: &Path) -> Option<Self> {
        let identity = match read(&sys.join("devices/system/cpu/modalias")) {
            Ok(alias) => parse_modalias(&alias),
            Err(_) => identity_of(&[0, 1].map(cpuid)),
        }?;
        let number = |name| pmu_type(sys, name);
        let hybrid = ["cpu_core", "cpu_atom", "cpu_lowpower"];
        let mut pmus: Vec<u32> = hybrid.into_iter().filter_map(number).collect();
        if pmus.is_empty() {
            pmus.push(PERF_TYPE_RAW);
        }
        Some(Self { identity, pmus })
    }

    /// Whether the sysfs at `sys` shows that the kernel drives no core PMU.
    pub(super) fn lacks_pmu(sys: &Path) -> bool {
        let listed = |name| pmu_type(sys, name).is_some();
        listed("software") && !listed("cpu") && !listed("cpu_core")
    }

    /// Whether the processor `is_hybrid`, and the sysfs at `sys` does not name its PMUs.
    pub(super) fn hides_cores(sys: &Path, is_hybrid: bool) -> bool {
        is_hybrid && ["cpu", "cpu_core"].map(|name| pmu_type(sys, name)) == [None; 2]
    }

    pub(super) fn cores(&self) -> impl Iterator<Item = Core> {
        let pmus = self.pmus.iter().enumerate();
        pmus.map(|(place, pmu)| Core::new(self.identity, place, *pmu))
    }

    pub(super) fn generation(&self) -> &'static Generation {
        self.identity.generation()
    }

    pub(super) fn is_hybrid(&self) -> bool {
        self.pmus.len() > 1
    }

    /// Whether we know more of this processor than its vendor's architecture.
    pub(super) fn is_listed(&self) -> bool {
        let unlisted = Identity {
            family: 0,
            ..self.identity
        };
        self.generation() != unlisted.generation()
    }

    /// Whether every event code means the same here as to `guest`.
    pub(crate) fn shares_codes_with(&self, guest: Identity) -> bool {
        let model = |cpu: Identity| (cpu.vendor, cpu.family, cpu.model);
        let same_core = self.is_listed() && self.generation() == guest.generation();
        !self.is_hybrid() && (same_core || model(self.identity) == model(guest))
    }
}

/// The `perf_event_attr::type` of the PMU called `name`.
fn pmu_type(sys: &Path, name: &str) -> Option<u32> {
    let file = sys.join("bus/event_source/devices").join(name).join("type");
    read(&file).ok()?.trim().parse().ok()
}

/// The start of a file. Reading all of it would add `statx` to the embedder's seccomp filter.
fn read(file: &Path) -> io::Result<String> {
    io::read_to_string(File::open(file)?.take(64))
}

fn cpuid(function: u32) -> CpuidLeaf {
    let leaf = sys::cpuid(function);
    CpuidLeaf {
        function,
        eax: leaf.eax,
        ebx: leaf.ebx,
        ecx: leaf.ecx,
        edx: leaf.edx,
        ..CpuidLeaf::default()
    }
}

/// Reads `cpu:type:x86,ven0000fam0006mod008F:feature:…`.
fn parse_modalias(alias: &str) -> Option<Identity> {
    let field = |name| u32::from_str_radix(alias.split_once(name)?.1.get(..4)?, 16).ok();
    Some(Identity {
        vendor: match field("ven")? {
            0 => Vendor::Intel,
            2 => Vendor::Amd,
            _ => return None,
        },
        family: field("fam")?,
        model: field("mod")?,
        stepping: 0,
    })
}
