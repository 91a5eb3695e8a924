// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! All of a stopped guest but its memory.

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, Msrs, kvm_clock_data,
    kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs,
    kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vm_superio::SerialState;

use super::totals::Totals;
use super::virtio::FileDevice;

/// What one process leaves for the next.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub vcpus: Vec<(vm_pmu::VcpuState, KvmVcpu)>,
    pub vm: KvmVm,
    #[serde(with = "Serial")]
    pub serial: SerialState,
    pub files: Vec<FileDevice>,
    pub totals: Totals,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Serial {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

/// What KVM keeps for a VM.
#[derive(Serialize, Deserialize)]
pub struct KvmVm {
    irqchips: Vec<kvm_irqchip>,
    clock: u64,
}

impl KvmVm {
    pub fn save(vm: &VmFd) -> Result<Self> {
        let ids = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        let mut irqchips = Vec::from(ids.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        }));
        for chip in &mut irqchips {
            vm.get_irqchip(chip)?;
        }
        let clock = vm.get_clock()?.clock;
        Ok(Self { irqchips, clock })
    }

    /// The guest's time goes on from where it stood.
    pub fn restore(&self, vm: &VmFd) -> Result<()> {
        for chip in &self.irqchips {
            vm.set_irqchip(chip)?;
        }
        Ok(vm.set_clock(&kvm_clock_data {
            clock: self.clock,
            ..Default::default()
        })?)
    }
}

/// What KVM keeps for a vCPU.
#[derive(Serialize, Deserialize)]
pub struct KvmVcpu {
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug_regs: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

impl KvmVcpu {
    /// Saves those of `msrs` that the vCPU has.
    pub fn save(vcpu: &VcpuFd, msrs: &[u32]) -> Result<Self> {
        let present = |&index| Some((index, read_msr(vcpu, index)?));
        Ok(Self {
            // First, as it makes the vCPU take a pending INIT or startup IPI.
            mp_state: vcpu.get_mp_state()?,
            regs: vcpu.get_regs()?,
            sregs: vcpu.get_sregs()?,
            xsave: vcpu.get_xsave()?,
            xcrs: vcpu.get_xcrs()?,
            debug_regs: vcpu.get_debug_regs()?,
            lapic: vcpu.get_lapic()?,
            msrs: msrs.iter().filter_map(present).collect(),
            events: vcpu.get_vcpu_events()?,
        })
    }

    pub fn restore(&self, vcpu: &VcpuFd) -> Result<()> {
        vcpu.set_mp_state(self.mp_state)?;
        vcpu.set_regs(&self.regs)?;
        vcpu.set_sregs(&self.sregs)?;
        // SAFETY: This VMM enables no component that would make the area longer than `kvm_xsave`.
        unsafe { vcpu.set_xsave(&self.xsave) }?;
        vcpu.set_xcrs(&self.xcrs)?;
        vcpu.set_debug_regs(&self.debug_regs)?;
        // After the APIC's base, and before its timer's deadline.
        vcpu.set_lapic(&self.lapic)?;
        for &(index, value) in &self.msrs {
            // Some can be read, but not written even with the value that they have.
            if read_msr(vcpu, index) != Some(value) {
                write_msr(vcpu, index, value)?;
            }
        }
        // Last, as writing the registers discards a pending exception.
        Ok(vcpu.set_vcpu_events(&self.events)?)
    }
}

fn one_msr(index: u32, data: u64) -> Msrs {
    let entry = kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Msrs::from_entries(&[entry]).expect("one entry is within the limit")
}

fn read_msr(vcpu: &VcpuFd, index: u32) -> Option<u64> {
    let mut msrs = one_msr(index, 0);
    (vcpu.get_msrs(&mut msrs) == Ok(1)).then(|| msrs.as_slice()[0].data)
}

pub fn write_msr(vcpu: &VcpuFd, index: u32, value: u64) -> Result<()> {
    let written = vcpu.set_msrs(&one_msr(index, value));
    ensure!(
        written.context("cannot write an MSR")? == 1,
        "KVM refused MSR {index:#x}"
    );
    Ok(())
}
