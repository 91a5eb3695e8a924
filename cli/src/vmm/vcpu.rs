// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A vCPU: its creation, its loop, and its saved state.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kvm_ioctls::{VcpuExit, VcpuFd};
use vm_memory::{GuestAddress, GuestMemoryMmap};
use vm_pmu::{Claim, VcpuPmu, VcpuState};

use super::config::Config;
use super::control::Control;
use super::devices::{self, Devices};
use super::layout::STATS_PORT;
use super::seccomp::Filter;
use super::snapshot::{KvmVcpu, write_msr};
use super::totals::Totals;
use super::vm::Vm;
use super::{boot, cpuid, repeatable};

/// The MSRs that firmware would set: MTRRs on with write-back memory, and fast strings.
const FIRMWARE_MSRS: [(u32, u64); 2] = [(0x2ff, 1 << 11 | 6), (0x1a0, 1)];

/// On a busy host a migration can outlast the interval, and the guest must still get somewhere.
const LEAST_EXITS_BETWEEN_MIGRATIONS: u64 = 16;

/// A vCPU and its PMU.
pub struct Vcpu<'a> {
    vm: &'a Vm,
    fd: VcpuFd,
    pmu: VcpuPmu<&'a GuestMemoryMmap>,
    migrate_every: Option<Duration>,
    /// Of the PMUs that it had before this one.
    earlier: Totals,
    finished: bool,
}

impl<'a> Vcpu<'a> {
    /// Creates vCPU `index`. All but the first wait for a startup IPI.
    pub fn new(vm: &'a Vm, index: u8, config: &Config) -> Result<Self> {
        let fd = vm.fd.create_vcpu(index.into())?;
        let mut cpuid = cpuid::for_vcpu(&vm.cpuid, index, config.cpus)?;
        vm.pmu.patch_cpuid(&mut cpuid)?;
        if config.repeatable {
            cpuid = repeatable::impose(&cpuid, config.cpus)?;
        }
        fd.set_cpuid2(&cpuid).context("KVM refused the CPUID")?;
        for (index, value) in FIRMWARE_MSRS {
            write_msr(&fd, index, value)?;
        }
        Ok(Self {
            pmu: vm.pmu.create_vcpu(&fd, &vm.memory)?,
            migrate_every: config.migrate_every,
            earlier: Totals::default(),
            finished: false,
            vm,
            fd,
        })
    }

    pub fn tsc_khz(&self) -> Result<u32> {
        self.fd
            .get_tsc_khz()
            .context("cannot read the TSC's frequency")
    }

    /// Points the vCPU at the kernel's `entry`.
    pub fn enter(&self, entry: GuestAddress) -> Result<()> {
        boot::enter(&self.fd, entry)
    }

    pub fn save(&mut self) -> Result<(VcpuState, KvmVcpu)> {
        let pmu = self.pmu.save(&mut self.fd)?;
        Ok((pmu, KvmVcpu::save(&self.fd, &self.vm.saved_msrs)?))
    }

    pub fn restore(&mut self, pmu: &VcpuState, kvm: &KvmVcpu) -> Result<()> {
        self.pmu.restore(pmu)?;
        kvm.restore(&self.fd)
    }

    pub fn add_to(&mut self, totals: &mut Totals) {
        totals.pmu += self.earlier.pmu;
        totals.pmu += self.pmu.stats();
        totals.migrations += self.earlier.migrations;
    }

    /// Whether the agent has sent its exit status on this vCPU.
    pub fn has_finished(&self) -> bool {
        self.finished
    }

    /// Runs the vCPU on this thread until the agent sends its exit status or `control` stops it.
    pub fn run(
        &mut self,
        devices: &Devices,
        control: &Control,
        filter: Option<&Filter>,
    ) -> Result<()> {
        let _running = control.enlist();
        filter.map(Filter::apply).transpose()?;
        self.pmu.bind_thread()?;
        let (mut migrated, mut exits) = (Instant::now(), 0);
        while !self.finished {
            if control.is_stopping() {
                self.fd.set_kvm_immediate_exit(1);
            }
            // KVM completes an exit of the VMM's only at the next run, and cannot save it before.
            if self.run_once(devices)? {
                continue;
            }
            if control.is_stopping() {
                break;
            }
            exits += 1;
            let due = |every| migrated.elapsed() >= every;
            if exits >= LEAST_EXITS_BETWEEN_MIGRATIONS && self.migrate_every.is_some_and(due) {
                self.migrate().context("cannot migrate the PMU")?;
                (migrated, exits) = (Instant::now(), 0);
            }
        }
        Ok(())
    }

    /// Returns whether the exit was one that the VMM had to serve.
    fn run_once(&mut self, devices: &Devices) -> Result<bool> {
        self.pmu.before_run(&mut self.fd)?;
        let exit = self.fd.run();
        if self.pmu.handle_exit(&exit) == Claim::Mine {
            return Ok(false);
        }
        let exit = match exit {
            Ok(exit) => exit,
            // A signal arrived, or the vCPU has just received its startup IPI.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => return Ok(false),
            Err(error) => return Err(error).context("cannot run the vCPU"),
        };
        match exit {
            VcpuExit::IoIn(STATS_PORT, data) => {
                data.fill(b' ');
                // A read that is too short gets as much as fits.
                let _ = serde_json::to_writer(data, &self.pmu.stats());
            }
            VcpuExit::IoIn(port, data) => devices.read_port(port, data),
            VcpuExit::IoOut(port, data) => devices.write_port(port, data)?,
            VcpuExit::MmioRead(address, data) => devices.read_memory(address, data),
            VcpuExit::MmioWrite(address, data) => {
                self.finished = devices.write_memory(address, data)?.is_break();
            }
            // KVM found these invalid, and shows them only because the PMU asked to see such.
            VcpuExit::X86Rdmsr(read) => *read.error = 1,
            VcpuExit::X86Wrmsr(write) => *write.error = 1,
            VcpuExit::Shutdown => bail!("{} (triple fault)", devices::RESET),
            exit => bail!("the vCPU stopped with the unexpected exit {exit:x?}"),
        }
        Ok(true)
    }

    /// Moves the PMU's state, as JSON, into a new PMU.
    fn migrate(&mut self) -> Result<()> {
        let json = serde_json::to_vec(&self.pmu.save(&mut self.fd)?)?;
        self.earlier.pmu += self.pmu.stats();
        self.earlier.migrations += 1;
        self.pmu = self.vm.pmu.create_vcpu(&self.fd, &self.vm.memory)?;
        self.pmu.restore(&serde_json::from_slice(&json)?)?;
        Ok(self.pmu.bind_thread()?)
    }
}
