// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMU of one vCPU, as its embedder calls it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use kvm_bindings::kvm_guest_debug;
use kvm_ioctls::{VcpuExit, VcpuFd};
use vm_memory::GuestAddressSpace;

use super::doorbell::Doorbell;
use super::entries::Entries;
use super::error::{Action, Error};
use super::ioctl::Ioctls;
use super::run_loop::{Claim, RunLoop};
use super::shared::Shared;
use super::state::VcpuState;
use crate::stats::{Stats, StatsHandle};

/// Makes a value `Sync`, as a shared reference to this gives access to nothing. It is never locked.
struct Exclusive<T>(Mutex<T>);

impl<T> Exclusive<T> {
    fn get(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The PMU of one vCPU. See the [crate's example](crate#embedding).
///
/// Every method that takes a `VcpuFd` must get the one that the PMU was created for.
pub struct VcpuPmu<M> {
    memory: M,
    vm: Arc<OwnedFd>,
    run_loop: Exclusive<RunLoop>,
}

impl<M: GuestAddressSpace> VcpuPmu<M> {
    pub(super) fn new(
        shared: Arc<Shared>,
        vm: Arc<OwnedFd>,
        vcpu: &VcpuFd,
        memory: M,
    ) -> Result<Self, Error> {
        let doorbell = Doorbell::new(vcpu).action("map the vCPU's run structure")?;
        let tsc_khz = vcpu.get_tsc_khz().action("read the TSC's frequency")?;
        let entries = shared.needs_entries().then(|| Entries::open(vcpu));
        let mut run_loop = RunLoop::new(shared, doorbell, tsc_khz);
        run_loop.entries = entries.transpose().action("open the vCPU's statistics")?;
        Ok(Self {
            memory,
            vm,
            run_loop: Exclusive(Mutex::new(run_loop)),
        })
    }

    fn parts<'a>(&'a mut self, vcpu: &'a mut VcpuFd) -> (&'a mut RunLoop, Ioctls<'a>, &'a M) {
        let vm = self.vm.as_fd();
        (self.run_loop.get(), Ioctls { vcpu, vm }, &self.memory)
    }

    /// Attaches the PMU to the calling thread, which is to run the vCPU.
    ///
    /// The thread must not block [`Config::kick_signal`](crate::Config::kick_signal). To move a
    /// vCPU to another thread, [settle](Self::settle) it and call this there.
    pub fn bind_thread(&mut self) -> Result<(), Error> {
        self.run_loop.get().bind_thread()
    }

    /// Serves the last exit, and readies the vCPU. Call it just before each `VcpuFd::run`.
    pub fn before_run(&mut self, vcpu: &mut VcpuFd) -> Result<(), Error> {
        let (run_loop, mut port, memory) = self.parts(vcpu);
        run_loop.before_run(&mut port, || memory.memory())
    }

    /// Says whose exit `VcpuFd::run` has just returned. Call it with every result, errors too.
    pub fn handle_exit(&mut self, exit: &Result<VcpuExit<'_>, kvm_ioctls::Error>) -> Claim {
        self.run_loop.get().handle_exit(exit)
    }

    /// Makes KVM's state whole: finishes a trap that is half done, and settles a trace.
    ///
    /// Call it before you read or write the vCPU's registers yourself, from any thread, once the
    /// VMM's own last exit is complete. A pause that touches no register does not need it.
    pub fn settle(&mut self, vcpu: &mut VcpuFd) -> Result<(), Error> {
        let (run_loop, mut port, memory) = self.parts(vcpu);
        run_loop.settle(&mut port, &*memory.memory())
    }

    /// [Settles](Self::settle) the vCPU and returns its PMU's state.
    ///
    /// Settling may raise an interrupt or write a record, so save KVM's state and the last dirty
    /// pages after it. The vCPU may run on afterwards.
    pub fn save(&mut self, vcpu: &mut VcpuFd) -> Result<VcpuState, Error> {
        let (run_loop, mut port, memory) = self.parts(vcpu);
        run_loop.save(&mut port, &*memory.memory())
    }

    /// Takes on a saved state. A refused one changes nothing.
    ///
    /// It may come before or after [`bind_thread`](Self::bind_thread), and before or after KVM's
    /// own state is restored. [Settle](Self::settle) a vCPU that has already run first.
    pub fn restore(&mut self, state: &VcpuState) -> Result<(), Error> {
        self.run_loop.get().restore(state)
    }

    /// Returns the PMU to its power-on state. [Settle](Self::settle) the vCPU first.
    ///
    /// An INIT needs no call: it leaves a processor's PMU as it is.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.run_loop.get().reset()
    }

    /// Use this in place of `VcpuFd::set_guest_debug`, which would remove the RDPMC trap. It
    /// [settles](Self::settle) the vCPU.
    ///
    /// The debugger keeps its register numbers, and its exits are [`Claim::NotMine`]. While it is
    /// enabled counters run, but samples that need the tracer are dropped. A single step over
    /// RDPMC also runs the next instruction.
    ///
    /// A setup with four hardware breakpoints is refused. So is any under [`Counters::Exact`](crate::Counters::Exact),
    ///
    /// which needs the debug registers for every count.
    pub fn set_guest_debug(
        &mut self,
        vcpu: &mut VcpuFd,
        setup: &kvm_guest_debug,
    ) -> Result<(), Error> {
        let (run_loop, mut port, memory) = self.parts(vcpu);
        run_loop.set_guest_debug(&mut port, &*memory.memory(), setup)
    }

    /// Totals since the PMU was created.
    pub fn stats(&mut self) -> Stats {
        self.run_loop.get().core.stats()
    }

    /// A handle through which any thread can read those totals while the vCPU runs.
    pub fn stats_handle(&mut self) -> StatsHandle {
        self.run_loop.get().core.published.clone()
    }
}
