// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A library to preload into a VMM, so that its perf system calls meet a scripted PMU.
//!
//! It stands in front of five functions of the C library. It watches `KVM_RUN`, to count only while
//! the guest runs and to take the guest's orders, but changes nothing that KVM does. It makes only
//! system calls that the VMM makes too, so it works under the VMM's seccomp filter.

mod counters;
mod rings;

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long, c_ulong, c_void};
use std::sync::Mutex;

use kvm_bindings::{KVM_EXIT_IO, KVM_EXIT_IO_OUT, kvm_run};
use perf_event_open_sys::bindings::perf_event_attr;

use crate::counters::pmu;
use crate::rings::rings;

const KVM_RUN: u32 = 0xae80;

/// The first shared mapping of each descriptor. A vCPU's is its run structure.
static MAPPINGS: Mutex<BTreeMap<c_int, usize>> = Mutex::new(BTreeMap::new());

/// Makes a system call, and returns its result or the negative of its error.
///
/// # Safety
///
/// The arguments must be valid for the call.
unsafe fn kernel<const N: usize>(number: c_long, given: [usize; N]) -> isize {
    let mut arguments = [0; 6];
    arguments[..N].copy_from_slice(&given);
    let result;
    // SAFETY: the caller vouches for the call, which changes only these registers.
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            in("r10") arguments[3],
            in("r8") arguments[4],
            in("r9") arguments[5],
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
    }
    result
}

/// Turns the result of [`kernel`] into the C library's.
fn finish(result: isize) -> isize {
    if !(-4095..0).contains(&result) {
        return result;
    }
    // SAFETY: every thread has an `errno`.
    unsafe { *libc::__errno_location() = -result as c_int };
    -1
}

/// # Safety
///
/// As for the C library's. On x86-64, variadic integers arrive as fixed ones do.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    if number == libc::SYS_perf_event_open {
        // SAFETY: the VMM passes a whole structure.
        let attr = unsafe { *(a as *const perf_event_attr) };
        if let Some(result) = rings().open(attr, d as c_int) {
            return finish(result);
        }
        if counters::is_core_event(&attr) {
            return finish(pmu().open(attr, b as c_int, d as c_int, e));
        }
    }
    // SAFETY: this is the caller's own call.
    finish(unsafe { kernel(number, [a, b, c, d, e, f]) })
}

/// # Safety
///
/// As for [`syscall`].
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: usize) -> c_int {
    // SAFETY: this is the caller's own call.
    let real = || unsafe { kernel(libc::SYS_ioctl, [fd as _, request as _, argument]) };
    let result = if request as u32 == KVM_RUN {
        pmu().enter_guest();
        let result = real();
        pmu().leave_guest(port_write(fd).filter(|_| result == 0));
        result
    } else {
        let scripted = pmu().control(fd, request as u32, argument);
        let scripted = scripted.or_else(|| rings().control(fd, request as u32));
        scripted.unwrap_or_else(real)
    };
    finish(result) as c_int
}

/// The port and the byte, if the vCPU's last exit wrote one.
fn port_write(vcpu: c_int) -> Option<(u16, u8)> {
    let run = *MAPPINGS.lock().unwrap().get(&vcpu)? as *const kvm_run;
    // SAFETY: the VMM keeps the mapping while it runs the vCPU, and KVM puts the data inside it.
    unsafe {
        let io = (*run).__bindgen_anon_1.io;
        let written = (*run).exit_reason == KVM_EXIT_IO && io.direction == KVM_EXIT_IO_OUT as u8;
        written.then(|| (io.port, *run.cast::<u8>().add(io.data_offset as usize)))
    }
}

/// # Safety
///
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize {
    // SAFETY: this is the caller's own call.
    let result = unsafe { kernel(libc::SYS_read, [fd as _, buffer as _, length]) };
    let scripted = pmu().reading(fd).filter(|_| result > 0);
    finish(scripted.map_or(result, |words| {
        let size = size_of_val(&words[..]).min(length);
        // SAFETY: both hold `size` bytes.
        unsafe { buffer.copy_from(words.as_ptr().cast(), size) };
        size as isize
    }))
}

/// # Safety
///
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    address: usize,
    length: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: usize,
) -> isize {
    // The allocator maps memory while the rings are locked.
    if let Some(result) = (fd >= 0).then(|| rings().map(fd, length)).flatten() {
        return finish(result);
    }
    let arguments = [address, length, access as _, flags as _, fd as _, offset];
    // SAFETY: this is the caller's own call.
    let result = finish(unsafe { kernel(libc::SYS_mmap, arguments) });
    if result != -1 && fd >= 0 && flags & libc::MAP_SHARED != 0 {
        MAPPINGS.lock().unwrap().entry(fd).or_insert(result as _);
    }
    result
}

/// # Safety
///
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn close(fd: c_int) -> c_int {
    MAPPINGS.lock().unwrap().remove(&fd);
    pmu().forget(fd);
    rings().forget(fd);
    // SAFETY: this is the caller's own call.
    finish(unsafe { kernel(libc::SYS_close, [fd as _]) }) as c_int
}
