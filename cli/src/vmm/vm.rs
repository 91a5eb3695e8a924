// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Creates the VM: its memory, interrupt controllers and PMU.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vm_pmu::{Counters, Host, TranslatorMemory, VmPmu};

use super::config::Config;
use super::layout;
use crate::host;
use crate::protocol::{MAX_PAYLOAD, mailbox};

/// A VM that has no vCPU yet.
pub struct Vm {
    /// The CPUID that KVM supports.
    pub cpuid: CpuId,
    /// The MSRs that KVM wants saved.
    pub saved_msrs: Vec<u32>,
    pub pmu: VmPmu,
    pub fd: VmFd,
    /// Declared after `fd`, so that it is unmapped after the VM has gone.
    pub memory: GuestMemoryMmap,
}

impl Vm {
    /// `memory` holds the guest's memory, if that is to outlive the process.
    pub fn new(config: &Config, memory: Option<File>) -> Result<Self> {
        let kvm = host::open_kvm()?;
        let memory = allocate(config.memory, memory)?;
        let fd = kvm.create_vm().context("cannot create a VM")?;
        fd.set_tss_address(layout::KVM_TSS)?;
        for (slot, region) in (0..).zip(memory.iter()) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: The regions are disjoint, and stay mapped for as long as a vCPU runs.
            unsafe { fd.set_user_memory_region(region) }.context("cannot give the VM memory")?;
        }
        fd.create_irq_chip()
            .context("cannot create the interrupt controllers")?;
        let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        let host = Host::probe(&kvm)?;
        let mut pmu = config.pmu.config_on(&host, &cpuid);
        pmu.baseline = config.baseline.map(|pool| pool.features);
        pmu.max_counters = config.baseline.map(|pool| pool.general_counters);
        if pmu.counters == Some(Counters::Exact) && !config.pmu.no_translator {
            let address = layout::translator(config.memory);
            let copies = TranslatorMemory::new(address, config.cpus.into())?;
            let region = copies.region(memory.num_regions() as u32);
            // SAFETY: The region lies above the others, and the PMU keeps it for as long as a vCPU runs.
            unsafe { fd.set_user_memory_region(region) }.context("cannot give the VM memory")?;
            pmu.translator = Some(copies);
        }
        let pmu = VmPmu::new(&host, &fd, &cpuid, &pmu)?;
        pmu.install_msr_filter(&fd)?;
        Ok(Self {
            saved_msrs: kvm.get_msr_index_list()?.as_slice().to_vec(),
            cpuid,
            pmu,
            fd,
            memory,
        })
    }
}

/// Maps RAM and the mailbox's buffer. In a `file`, each byte's offset is its guest address.
pub fn allocate(ram_size: u64, file: Option<File>) -> Result<GuestMemoryMmap> {
    let mut ranges: Vec<_> = layout::ram(ram_size)
        .into_iter()
        .map(|range| {
            (
                GuestAddress(range.start),
                (range.end - range.start) as usize,
            )
        })
        .chain([(GuestAddress(mailbox::BUFFER), MAX_PAYLOAD)])
        .collect();
    ranges.sort();
    if let (Some(file), Some(&(start, len))) = (&file, ranges.last()) {
        file.set_len(start.0 + len as u64)?;
    }
    let file = file.map(Arc::new);
    let ranges = ranges.into_iter().map(|(start, len)| {
        let offset = file.clone().map(|file| FileOffset::from_arc(file, start.0));
        (start, len, offset)
    });
    let memory = GuestMemoryMmap::from_ranges_with_files(ranges);
    let memory = memory.context("cannot map the guest's memory")?;
    for region in memory.iter() {
        // Huge pages spare the guest most of its faults. It also runs without them.
        // SAFETY: The range is a mapping of ours, and the advice changes no content.
        unsafe { libc::madvise(region.as_ptr().cast(), region.size(), libc::MADV_HUGEPAGE) };
    }
    Ok(memory)
}
