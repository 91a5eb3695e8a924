// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The main thread's hold on the vCPU threads.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use super::devices::lock;

/// A signal that lands just outside `KVM_RUN` is lost, so it is sent again this often.
const KICK_INTERVAL: Duration = Duration::from_millis(10);

/// Lets the main thread learn that a vCPU has ended, and stop the rest.
pub struct Control {
    stopping: AtomicBool,
    ended: EventFd,
    /// The threads that are inside [`Vcpu::run`](super::Vcpu::run).
    running: Mutex<Vec<Thread>>,
    left: Condvar,
}

/// A `pthread_t`, which on some C libraries is a pointer and so cannot be shared.
type Thread = usize;

impl Control {
    pub fn new() -> Result<Self> {
        extern "C" fn ignore(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {}
        register_signal_handler(SIGRTMIN(), ignore)?;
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

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    /// Takes the vCPUs that are in the guest out of it.
    pub fn interrupt_all(&self) {
        interrupt(&lock(&self.running));
    }

    /// Returns once no vCPU runs.
    pub fn stop_all(&self) {
        self.stopping.store(true, Ordering::Release);
        let mut running = lock(&self.running);
        while !running.is_empty() {
            interrupt(&running);
            let waited = self.left.wait_timeout(running, KICK_INTERVAL);
            running = waited.expect("nothing panics under this lock").0;
        }
    }

    /// Counts the calling thread as running, until the result is dropped.
    pub fn enlist(&self) -> impl Sized {
        // SAFETY: `pthread_self` has no precondition.
        let thread = unsafe { libc::pthread_self() } as Thread;
        lock(&self.running).push(thread);
        Running(self, thread)
    }
}

fn interrupt(running: &MutexGuard<Vec<Thread>>) {
    for &thread in running.iter() {
        // SAFETY: The thread lives, since it must take this lock to leave the list.
        unsafe { libc::pthread_kill(thread as libc::pthread_t, SIGRTMIN()) };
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
