// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Takes a vCPU out of the guest when a signal arrives, wherever its thread is at the time.
//!
//! A signal ends `KVM_RUN` only if it lands inside the call. So the handler also sets
//! `immediate_exit`, which ends the next call at once. It uses a bit of that byte that VMMs do not.

use std::cell::{Cell, RefCell};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};
use std::{io, mem, ptr};

use kvm_bindings::kvm_run;

const OUR_BIT: u8 = 0x80;

/// Keeps the doorbell behind [`CURRENT`] alive.
struct Owner(Option<Arc<Doorbell>>);

impl Drop for Owner {
    fn drop(&mut self) {
        CURRENT.set(ptr::null());
    }
}

thread_local! {
    // Has no destructor and needs no initialisation, so a signal handler may read it.
    static CURRENT: Cell<*const Doorbell> = const { Cell::new(ptr::null()) };
    static OWNER: RefCell<Owner> = const { RefCell::new(Owner(None)) };
}

extern "C" fn on_signal(_: libc::c_int) {
    // SAFETY: `CURRENT` is null or points into the `Arc` that this thread's `OWNER` holds.
    if let Some(doorbell) = unsafe { CURRENT.get().as_ref() } {
        doorbell.ring();
    }
}

/// Makes `signal` ring the doorbell of the thread that it reaches.
///
/// A perf event that cannot queue its signal sends `SIGIO`, which by default ends the process.
pub(super) fn install_handler(signal: libc::c_int) -> io::Result<()> {
    // SAFETY: `sigaction` is plain data, for which zero is valid.
    let mut present: libc::sigaction = unsafe { mem::zeroed() };
    // SAFETY: without a new action, the call only fills `present`.
    unsafe { libc::sigaction(libc::SIGIO, ptr::null(), &mut present) };
    if present.sa_sigaction == libc::SIG_DFL {
        ring_on(libc::SIGIO)?;
    }
    ring_on(signal)
}

fn ring_on(signal: libc::c_int) -> io::Result<()> {
    // SAFETY: `sigaction` is plain data, for which zero is valid.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    action.sa_sigaction = on_signal as *const () as usize;
    // The VMM's own blocking calls on a vCPU thread carry on. `KVM_RUN` never restarts.
    action.sa_flags = libc::SA_RESTART;
    // SAFETY: the handler only touches atomics and a constant-initialised thread-local.
    match unsafe { libc::sigaction(signal, &action, ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Our own mapping of a vCPU's run structure, which stays valid if the `VcpuFd` is dropped.
pub(super) struct Doorbell {
    /// It never changes, and what it points to is only accessed atomically.
    run: AtomicPtr<libc::c_void>,
    rung: AtomicBool,
    /// The PMU has gone, so nothing would answer.
    retired: AtomicBool,
}

impl Doorbell {
    pub(super) fn new(vcpu: &impl AsRawFd) -> io::Result<Arc<Self>> {
        let (len, fd) = (size_of::<kvm_run>(), vcpu.as_raw_fd());
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: this makes a new mapping, at an address that the kernel chooses.
        let run = unsafe { libc::mmap(ptr::null_mut(), len, protection, libc::MAP_SHARED, fd, 0) };
        if run == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let (rung, retired) = Default::default();
        let run = AtomicPtr::new(run);
        Ok(Arc::new(Self { run, rung, retired }))
    }

    fn immediate_exit(&self) -> &AtomicU8 {
        let offset = mem::offset_of!(kvm_run, immediate_exit);
        // SAFETY: the byte lies in the mapping, which lives as long as `self`.
        unsafe { AtomicU8::from_ptr(self.run.load(SeqCst).cast::<u8>().add(offset)) }
    }

    /// Makes this the doorbell of the calling thread.
    pub(super) fn bind(self: &Arc<Self>) {
        CURRENT.set(Arc::as_ptr(self));
        OWNER.with_borrow_mut(|owner| owner.0 = Some(Arc::clone(self)));
    }

    pub(super) fn is_bound(&self) -> bool {
        ptr::eq(CURRENT.get(), self)
    }

    /// Rings no more, and lets go of the calling thread if it is this doorbell's.
    pub(super) fn retire(&self) {
        self.retired.store(true, SeqCst);
        if self.is_bound() {
            CURRENT.set(ptr::null());
            OWNER.with_borrow_mut(|owner| owner.0 = None);
        }
        self.answer();
    }

    pub(super) fn ring(&self) {
        if !self.retired.load(SeqCst) {
            self.rung.store(true, SeqCst);
            self.bar();
        }
    }

    /// Makes `KVM_RUN` finish the last exit and return, without entering the guest.
    pub(super) fn bar(&self) {
        self.immediate_exit().fetch_or(OUR_BIT, SeqCst);
    }

    /// Lifts the bar, and leaves a ring for [`insist`](Self::insist).
    pub(super) fn unbar(&self) {
        self.immediate_exit().fetch_and(!OUR_BIT, SeqCst);
    }

    /// Rings again if a ring is unanswered, since the VMM may have cleared `immediate_exit`.
    pub(super) fn insist(&self) {
        if self.rung.load(SeqCst) {
            self.ring();
        }
    }

    /// Lifts the bar. Returns whether the doorbell has rung since the last call.
    pub(super) fn answer(&self) -> bool {
        self.unbar();
        self.rung.swap(false, SeqCst)
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing refers to it any more.
        unsafe { libc::munmap(*self.run.get_mut(), size_of::<kvm_run>()) };
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_signal_for_a_full_queue_does_not_end_the_process() {
        super::install_handler(libc::SIGRTMIN() + 1).unwrap();
        // SAFETY: the call takes an integer.
        assert_eq!(unsafe { libc::raise(libc::SIGIO) }, 0);
    }
}
