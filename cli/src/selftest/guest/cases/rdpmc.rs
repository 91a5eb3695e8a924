// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Cases for RDPMC.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use vmm_sys_util::signal::register_signal_handler;

use crate::selftest::guest::event::{self, Event};
use crate::selftest::settings::Settings;

/// Reads a running counter with each of `readers`, and checks that it only advances.
fn check_readings(settings: &Settings, readers: [fn(&Event) -> Result<u64>; 4]) -> Result<String> {
    let mut attr = event::cycles();
    attr.set_exclude_kernel(0);
    let event = Event::open(attr, None)?;
    let pause = if settings.exact { 1 } else { 1_000_000 };
    let mut readings = [0; 5];
    event.set_enabled(true)?;
    for (reading, read) in readings.iter_mut().zip(readers) {
        (0..pause).for_each(|round| _ = black_box(round));
        *reading = read(&event)?;
    }
    event.set_enabled(false)?;
    readings[4] = event.read()?;
    let seen = format!("read {readings:?}");
    // A counter that moves backwards seems to gain 2^48.
    let advances = readings[..4].is_sorted_by(|a, b| a < b) && readings[3] <= readings[4];
    ensure!(advances && readings[4] < 1 << 40, seen);
    Ok(seen)
}

/// Linux reads a running counter with RDPMC.
pub fn kernel(settings: &Settings) -> Result<String> {
    check_readings(settings, [Event::read; 4])
}

/// What ring 3 reads lies between what the kernel reads before and after.
pub fn user(settings: &Settings) -> Result<String> {
    let (kernel, user) = (Event::read, Event::read_directly);
    check_readings(settings, [kernel, user, user, kernel])
}

/// A counter that does not exist faults.
pub fn invalid(_: &Settings) -> Result<String> {
    static FAULTS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn skip_rdpmc(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
        FAULTS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: The kernel passes the interrupted context, for the handler alone to use.
        let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
        registers[libc::REG_RIP as usize] += 2;
    }
    register_signal_handler(libc::SIGSEGV, skip_rdpmc)?;
    let event = Event::open(event::cycles(), None)?;
    for (counter, faults) in [(event.counter()?, 0), (64, 1)] {
        event::rdpmc(counter);
        let seen = FAULTS.load(Ordering::Relaxed);
        ensure!(seen == faults, "counter {counter:#x} gave {seen} faults");
    }
    Ok("counter 64 faults".into())
}
