// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMU of one VM, as its embedder sets it up.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use kvm_bindings::{CpuId, KVM_MSR_EXIT_REASON_FILTER, KVM_MSR_EXIT_REASON_INVAL};
use kvm_ioctls::{VcpuFd, VmFd};
use vm_memory::GuestAddressSpace;

use super::config::Config;
use super::cpuid::{cpuid_of, leaves_of};
use super::error::{Action, Error};
use super::host::{Host, Offer};
use super::setup::{disable_kvm_pmu, filter_msrs};
use super::shared::Shared;
use super::vcpu::VcpuPmu;
use super::{confidential, doorbell};

/// The PMU of one VM. See the [crate's example](crate#embedding).
#[derive(Clone)]
pub struct VmPmu {
    shared: Arc<Shared>,
    vm: Arc<OwnedFd>,
}

impl VmPmu {
    /// Switches KVM's own PMU off, which has to happen before the VM's first vCPU is created.
    ///
    /// `cpuid` is the guest's, without the PMU. Only its identity is read.
    pub fn new(host: &Host, vm: &VmFd, cpuid: &CpuId, config: &Config) -> Result<Self, Error> {
        let shared = Arc::new(Shared::new(host, cpuid, config)?);
        confidential::refuse(vm)?;
        if let Some(why) = host.why_no_hardware().filter(|_| config.counters.is_none()) {
            log::warn!("the clock stands in for the host's counters, as {why}");
        }
        disable_kvm_pmu(vm)?;
        doorbell::install_handler(config.kick_signal).action("handle the kick signal")?;
        // SAFETY: `vm` keeps its descriptor open for the length of this call.
        let vm = unsafe { BorrowedFd::borrow_raw(vm.as_raw_fd()) };
        let vm = vm.try_clone_to_owned();
        let vm = Arc::new(vm.action("duplicate the VM's descriptor")?);
        Ok(Self { shared, vm })
    }

    /// What the guest gets.
    pub fn offer(&self) -> &Offer {
        &self.shared.offer
    }

    /// The MSRs whose reads and writes have to reach userspace. There are at most eight ranges.
    pub fn msr_ranges(&self) -> Vec<Range<u32>> {
        self.shared.profile.msr_ranges()
    }

    /// The `KVM_MSR_EXIT_REASON_*` bits that `KVM_CAP_X86_USER_SPACE_MSR` has to include.
    ///
    /// With `INVAL` among them, the VMM gets MSR exits that are not the PMU's. It answers those
    /// that it does not know by setting their `error`, which is what KVM would have done.
    pub fn msr_exit_reasons(&self) -> u32 {
        let invalid = self.shared.profile.needs_invalid_msr_exits();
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
        let impose_identity = self.shared.config.model.is_some();
        self.shared
            .profile
            .patch_cpuid(&mut leaves, impose_identity);
        #[cfg(feature = "translator")]
        if self.shared.config.translator.is_some() {
            // With this, a guest frees a page table without interrupting a vCPU that the host has
            // preempted. One that runs a copy would go on using that table.
            const KVM_FEATURES: u32 = 0x4000_0001;
            const PARAVIRTUAL_TLB_FLUSH: u32 = 1 << 9;
            let features = leaves
                .iter_mut()
                .filter(|leaf| leaf.function == KVM_FEATURES);
            features.for_each(|leaf| leaf.eax &= !PARAVIRTUAL_TLB_FLUSH);
        }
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
        VcpuPmu::new(Arc::clone(&self.shared), Arc::clone(&self.vm), vcpu, memory)
    }
}

#[cfg(all(test, feature = "tracer"))]
mod tests {
    use super::*;
    use crate::spec::models::Model;

    #[test]
    fn a_vmm_learns_what_to_filter_and_what_to_put_in_cpuid() {
        // IBS has a register among the x2APIC's, which no filter reaches.
        for (model, counter, reasons) in [(Model::Srf, 0x4c1, 4), (Model::Zen5, 0xc001_0201, 5)] {
            let (mut cpuid, model) = (CpuId::new(0).unwrap(), Some(model));
            let config = Config {
                model,
                ..Config::default()
            };
            let pmu = VmPmu {
                shared: Arc::new(Shared::new(&Host::without_pmu(), &cpuid, &config).unwrap()),
                vm: Arc::new(std::fs::File::open("/dev/null").unwrap().into()),
            };
            assert_eq!(
                (pmu.offer().model, pmu.msr_exit_reasons()),
                (model, reasons)
            );
            assert!(
                pmu.msr_ranges()
                    .iter()
                    .any(|range| range.contains(&counter))
            );
            pmu.patch_cpuid(&mut cpuid).unwrap();
            assert_eq!(
                crate::device::identity_of(&leaves_of(&cpuid)),
                model.map(Model::identity)
            );
        }
    }
}
