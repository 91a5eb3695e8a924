// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The part of the PMU that a VM's vCPUs share.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use kvm_bindings::{
    CpuId, KVM_CAP_PMU_CAPABILITY, KVM_CAP_X86_USER_SPACE_MSR, KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
    KVM_MSR_EXIT_REASON_FILTER, KVM_MSR_EXIT_REASON_INVAL, KVM_PMU_CAP_DISABLE, kvm_cpuid_entry2,
    kvm_enable_cap,
};
use kvm_ioctls::{MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VcpuFd, VmFd};
use vm_memory::GuestAddressSpace;

use super::apicv::Apicv;
use super::error::{Action, Error};
use super::records::Supply;
use super::{Config, Counters, Host, Offer, VcpuPmu, doorbell};
use crate::counting::clock::Clock;
#[cfg(feature = "tracer")]
use crate::counting::exact::Exact;
use crate::counting::hardware::Hardware;
use crate::counting::{Driver, EventWarnings, KickDriver};
use crate::device::{CpuidLeaf, Feature, Profile};
use crate::sampling::{RateLimiter, Sampler};
use crate::spec::identity::Vendor;
use crate::sys::Kick;
use crate::warnings::Warnings;

/// What every vCPU of a VM reads, and none writes.
pub(super) struct Shared {
    pub(super) vm: OwnedFd,
    pub(super) config: Config,
    pub(super) profile: Profile,
    host: Host,
    pub(super) offer: Offer,
    supply: Supply,
    pub(super) warnings: Warnings,
    pub(super) apicv: Apicv,
}

impl Shared {
    pub(super) fn has_debug_store(&self) -> bool {
        self.profile.identity().vendor == Vendor::Intel
            && self.profile.features().contains(Feature::Precise)
    }

    /// Opens the source for the thread that `kick` names.
    pub(super) fn driver(&self, kick: Kick, tsc_khz: u32) -> Result<Box<dyn Driver>, Error> {
        let look_ahead = self.config.look_ahead;
        let (identity, log) = (self.profile.identity(), || self.warnings.clone());
        let records = self.supply.provider(kick, log());
        let limiter = RateLimiter::new(self.host.trap_cost, log());
        let warnings = EventWarnings::new(log(), identity.generation());
        Ok(match self.offer.counters {
            Counters::Hardware => {
                let (pmu, events) = (self.host.pmu()?.clone(), self.config.events.clone());
                let source = <Hardware>::new(kick, pmu, identity, events, warnings);
                let source = source.action("start the hardware source")?;
                Box::new(KickDriver::new(
                    source,
                    Sampler::new(records, limiter),
                    look_ahead,
                ))
            }
            Counters::Clock => {
                let source = Clock::new(kick, tsc_khz, self.host.trap_cost, warnings);
                let source = source.action("start the clock source")?;
                Box::new(KickDriver::new(
                    source,
                    Sampler::new(records, limiter),
                    look_ahead,
                ))
            }
            #[cfg(not(feature = "tracer"))]
            Counters::Exact => return Err(super::error::EXACT_NOT_BUILT),
            #[cfg(feature = "tracer")]
            Counters::Exact => {
                let sampler = Sampler::new(records, limiter.only_frequencies());
                Box::new(Exact::new(sampler, look_ahead, warnings))
            }
        })
    }
}

/// The PMU of one VM. See the [crate's example](crate#embedding).
#[derive(Clone)]
pub struct VmPmu(Arc<Shared>);

impl VmPmu {
    /// Switches KVM's own PMU off, which has to happen before the VM's first vCPU is created.
    ///
    /// `cpuid` is the guest's, without the PMU. Only its identity is read.
    pub fn new(host: &Host, vm: &VmFd, cpuid: &CpuId, config: &Config) -> Result<Self, Error> {
        let (profile, offer, supply) = host.plan(cpuid, config)?;
        super::confidential::refuse(vm)?;
        if let Some(why) = host.why_no_hardware().filter(|_| config.counters.is_none()) {
            log::warn!("the clock stands in for the host's counters, as {why}");
        }
        disable_kvm_pmu(vm)?;
        doorbell::install_handler(config.kick_signal).action("handle the kick signal")?;
        // SAFETY: `vm` keeps its descriptor open for the length of this call.
        let vm = unsafe { BorrowedFd::borrow_raw(vm.as_raw_fd()) };
        Ok(Self(Arc::new(Shared {
            vm: vm
                .try_clone_to_owned()
                .action("duplicate the VM's descriptor")?,
            config: config.clone(),
            host: host.clone(),
            profile,
            offer,
            supply,
            warnings: Warnings::default(),
            apicv: Apicv::default(),
        })))
    }

    /// What the guest gets.
    pub fn offer(&self) -> &Offer {
        &self.0.offer
    }

    /// The MSRs whose reads and writes have to reach userspace. There are at most eight ranges.
    pub fn msr_ranges(&self) -> Vec<Range<u32>> {
        self.0.profile.msr_ranges()
    }

    /// The `KVM_MSR_EXIT_REASON_*` bits that `KVM_CAP_X86_USER_SPACE_MSR` has to include.
    ///
    /// With `INVAL` among them, the VMM gets MSR exits that are not the PMU's. It answers those
    /// that it does not know by setting their `error`, which is what KVM would have done.
    pub fn msr_exit_reasons(&self) -> u32 {
        let invalid = self.0.profile.needs_invalid_msr_exits();
        KVM_MSR_EXIT_REASON_FILTER
            | if invalid {
                KVM_MSR_EXIT_REASON_INVAL
            } else {
                0
            }
    }

    /// Sets the VM's one MSR filter to [`msr_ranges`](Self::msr_ranges) alone. A VMM with a filter
    /// of its own merges those ranges and [`msr_exit_reasons`](Self::msr_exit_reasons) instead.
    pub fn install_msr_filter(&self, vm: &VmFd) -> Result<(), Error> {
        filter_msrs(vm, &self.msr_ranges(), self.msr_exit_reasons())
    }

    /// Adds the PMU to a vCPU's CPUID. Make this the last change before `set_cpuid2`.
    pub fn patch_cpuid(&self, cpuid: &mut CpuId) -> Result<(), Error> {
        let mut leaves = leaves_of(cpuid);
        let impose_identity = self.0.config.model.is_some();
        self.0.profile.patch_cpuid(&mut leaves, impose_identity);
        *cpuid = cpuid_of(&leaves)?;
        Ok(())
    }

    /// Creates the PMU of `vcpu`, at any time and on any thread.
    ///
    /// Records are written through `memory`, so its dirty bitmap sees them.
    pub fn create_vcpu<M: GuestAddressSpace>(
        &self,
        vcpu: &VcpuFd,
        memory: M,
    ) -> Result<VcpuPmu<M>, Error> {
        VcpuPmu::new(Arc::clone(&self.0), vcpu, memory)
    }
}

pub(super) fn cpuid_of(leaves: &[CpuidLeaf]) -> Result<CpuId, Error> {
    let entry = |leaf: &CpuidLeaf| kvm_cpuid_entry2 {
        function: leaf.function,
        index: leaf.index,
        flags: if leaf.indexed {
            KVM_CPUID_FLAG_SIGNIFCANT_INDEX
        } else {
            0
        },
        eax: leaf.eax,
        ebx: leaf.ebx,
        ecx: leaf.ecx,
        edx: leaf.edx,
        ..kvm_cpuid_entry2::default()
    };
    let entries: Vec<_> = leaves.iter().map(entry).collect();
    CpuId::from_entries(&entries).map_err(|_| Error::Cpuid("has too many leaves"))
}

pub(super) fn leaves_of(cpuid: &CpuId) -> Vec<CpuidLeaf> {
    let leaf = |entry: &kvm_cpuid_entry2| CpuidLeaf {
        function: entry.function,
        index: entry.index,
        indexed: entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX != 0,
        eax: entry.eax,
        ebx: entry.ebx,
        ecx: entry.ecx,
        edx: entry.edx,
    };
    cpuid.as_slice().iter().map(leaf).collect()
}

fn enable(vm: &VmFd, cap: u32, argument: u32) -> Result<(), kvm_ioctls::Error> {
    vm.enable_cap(&kvm_enable_cap {
        cap,
        args: [argument.into(), 0, 0, 0],
        ..kvm_enable_cap::default()
    })
}

pub(super) fn disable_kvm_pmu(vm: &VmFd) -> Result<(), Error> {
    // The capability is absent where KVM's PMU is off already.
    let offered = vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into());
    if offered.max(0).cast_unsigned() & KVM_PMU_CAP_DISABLE == 0 {
        return Ok(());
    }
    enable(vm, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE)
        .action("switch KVM's PMU off, which has to precede the first vCPU")
}

pub(super) fn filter_msrs(vm: &VmFd, ranges: &[Range<u32>], reasons: u32) -> Result<(), Error> {
    /// A clear bit denies. This is the longest bitmap that KVM takes.
    static DENY: [u8; 0x600] = [0; 0x600];
    enable(vm, KVM_CAP_X86_USER_SPACE_MSR, reasons).action("enable MSR exits")?;
    let deny = |range: &Range<u32>| MsrFilterRange {
        flags: MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE,
        base: range.start,
        msr_count: range.end - range.start,
        bitmap: &DENY,
    };
    let ranges: Vec<_> = ranges.iter().map(deny).collect();
    vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &ranges)
        .action("set the MSR filter")
}
