// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A vCPU: its creation, its loop, and the means to stop it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::{VcpuExit, VcpuFd};
use vm_memory::{GuestAddress, GuestMemoryMmap};
use vm_pmu::{Claim, Stats, VcpuPmu};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use super::devices::{self, Devices, lock};
use super::seccomp::Filter;
use super::vm::Vm;
use super::{boot, cpuid};

/// The MSRs that firmware would set: MTRRs on with write-back memory, and fast strings.
const FIRMWARE_MSRS: [(u32, u64); 2] = [(0x2ff, 1 << 11 | 6), (0x1a0, 1)];

/// A signal that lands just outside `KVM_RUN` is lost, so it is sent again this often.
const KICK_INTERVAL: Duration = Duration::from_millis(10);

/// A vCPU and its PMU.
pub struct Vcpu<'a> {
    fd: VcpuFd,
    pmu: VcpuPmu<&'a GuestMemoryMmap>,
}

impl<'a> Vcpu<'a> {
    /// Creates vCPU `index` of `cpus`. The first starts at `entry`; the others wait for it.
    pub fn new(vm: &'a Vm, index: u8, cpus: u8, entry: GuestAddress) -> Result<Self> {
        let fd = vm.fd.create_vcpu(index.into())?;
        let mut cpuid = cpuid::for_vcpu(&vm.cpuid, index, cpus)?;
        vm.pmu.patch_cpuid(&mut cpuid)?;
        fd.set_cpuid2(&cpuid).context("KVM refused the CPUID")?;

        let msrs = FIRMWARE_MSRS.map(|(index, data)| kvm_msr_entry {
            index,
            data,
            ..Default::default()
        });
        let set = fd.set_msrs(&Msrs::from_entries(&msrs)?)?;
        ensure!(set == msrs.len(), "KVM refused MSR {:#x}", msrs[set].index);
        if index == 0 {
            boot::enter(&fd, entry)?;
        }
        let pmu = vm.pmu.create_vcpu(&fd, &vm.memory)?;
        Ok(Self { fd, pmu })
    }

    pub fn stats(&mut self) -> Stats {
        self.pmu.stats()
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
        while !control.stopping.load(Ordering::Acquire) {
            self.pmu.before_run(&mut self.fd)?;
            let exit = self.fd.run();
            if self.pmu.handle_exit(&exit) == Claim::Mine {
                continue;
            }
            let exit = match exit {
                Ok(exit) => exit,
                // A signal arrived, or the vCPU has just received its startup IPI.
                Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => continue,
                Err(error) => return Err(error).context("cannot run the vCPU"),
            };
            match exit {
                VcpuExit::IoIn(port, data) => devices.read_port(port, data),
                VcpuExit::IoOut(port, data) => devices.write_port(port, data)?,
                VcpuExit::MmioRead(_, data) => data.fill(0xff),
                VcpuExit::MmioWrite(address, data) => {
                    if devices.write_memory(address, data)?.is_break() {
                        break;
                    }
                }
                // KVM found these invalid, and shows them only because the PMU asked to see such.
                VcpuExit::X86Rdmsr(read) => *read.error = 1,
                VcpuExit::X86Wrmsr(write) => *write.error = 1,
                VcpuExit::Shutdown => bail!("{} (triple fault)", devices::RESET),
                exit => bail!("the vCPU stopped with the unexpected exit {exit:x?}"),
            }
        }
        Ok(())
    }
}

/// Lets the main thread learn that a vCPU has ended, and stop the rest.
pub struct Control {
    stopping: AtomicBool,
    ended: EventFd,
    /// The threads that are inside [`Vcpu::run`].
    running: Mutex<Vec<Thread>>,
    left: Condvar,
}

/// A `pthread_t`, which on some C libraries is a pointer and so cannot be shared.
type Thread = usize;

impl Control {
    pub fn new() -> Result<Self> {
        extern "C" fn interrupt(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {}
        register_signal_handler(SIGRTMIN(), interrupt)?;
        Ok(Self {
            stopping: AtomicBool::new(false),
            ended: EventFd::new(EFD_NONBLOCK)?,
            running: Mutex::default(),
            left: Condvar::new(),
        })
    }

    /// Becomes readable when any vCPU's loop ends, even by a panic.
    pub fn ended(&self) -> &EventFd {
        &self.ended
    }

    /// Returns once no vCPU runs.
    pub fn stop_all(&self) {
        self.stopping.store(true, Ordering::Release);
        let mut running = lock(&self.running);
        while !running.is_empty() {
            for &thread in running.iter() {
                // SAFETY: The thread lives, since it must take our lock to leave the list.
                unsafe { libc::pthread_kill(thread as libc::pthread_t, SIGRTMIN()) };
            }
            let waited = self.left.wait_timeout(running, KICK_INTERVAL);
            running = waited.expect("nothing panics under this lock").0;
        }
    }

    fn enlist(&self) -> Running<'_> {
        // SAFETY: `pthread_self` has no precondition.
        let thread = unsafe { libc::pthread_self() } as Thread;
        lock(&self.running).push(thread);
        Running(self, thread)
    }
}

/// A thread's place in [`Control::running`].
struct Running<'a>(&'a Control, Thread);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Self(control, thread) = self;
        lock(&control.running).retain(|other| other != thread);
        control.left.notify_one();
        // The write fails only if the counter is full, and then it is readable already.
        let _ = control.ended.write(1);
    }
}
