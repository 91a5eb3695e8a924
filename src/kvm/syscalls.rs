// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Every system call that the library makes, for an embedder's seccomp filters.
//!
//! Code that makes a new one adds a line here. The reference VMM's filter is built from these
//! lists, so the guest tests fail until it does.

use kvm_bindings::{
    KVMIO, kvm_cpuid2, kvm_debugregs, kvm_enable_cap, kvm_guest_debug, kvm_lapic_state, kvm_msi,
    kvm_msr_filter, kvm_msrs, kvm_regs, kvm_sregs, kvm_userspace_memory_region, kvm_vcpu_events,
    kvm_xsave,
};
use perf_event_open_sys::bindings as perf;
use vmm_sys_util::ioctl::{_IOC_NONE, _IOC_READ, _IOC_WRITE, ioctl_expr};

/// A system call, or one request of `ioctl` or `fcntl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Syscall {
    /// Such as `mmap`, `KVM_NMI` or `F_SETSIG`.
    pub name: &'static str,
    /// The number of the system call.
    pub number: libc::c_long,
    /// For `ioctl` and `fcntl`, the low 32 bits of the second argument.
    pub request: Option<u32>,
}

/// A kind of thread in the VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Thread {
    /// One that may call anything in this crate. Its list includes that of [`Vcpu`](Self::Vcpu),
    /// since a thread inherits the filter of the one that starts it.
    Vmm,
    /// One that calls only [`VmPmu::create_vcpu`](crate::VmPmu::create_vcpu) and the methods of
    /// [`VcpuPmu`](crate::VcpuPmu), and drops one.
    Vcpu,
}

impl Thread {
    /// What the library calls on such a thread, each once.
    ///
    /// It also allocates memory and uses the `log` crate. What those call is the embedder's choice,
    /// and is not listed.
    pub fn syscalls(self) -> impl Iterator<Item = Syscall> {
        let setup = if self == Self::Vmm { SETUP } else { &[] };
        VCPU.iter().chain(setup).copied()
    }
}

const VCPU: &[Syscall] = &[
    call("clock_gettime", libc::SYS_clock_gettime),
    call("close", libc::SYS_close),
    call("futex", libc::SYS_futex),
    call("getrandom", libc::SYS_getrandom),
    call("gettid", libc::SYS_gettid),
    call("madvise", libc::SYS_madvise),
    call("mmap", libc::SYS_mmap),
    call("munmap", libc::SYS_munmap),
    call("perf_event_open", libc::SYS_perf_event_open),
    call("pread64", libc::SYS_pread64),
    call("read", libc::SYS_read),
    call("rt_sigreturn", libc::SYS_rt_sigreturn),
    call("timer_create", libc::SYS_timer_create),
    call("timer_delete", libc::SYS_timer_delete),
    call("timer_settime", libc::SYS_timer_settime),
    // With debug assertions, the standard library checks a descriptor before it closes it.
    fcntl("F_GETFD", libc::F_GETFD),
    fcntl("F_SETFL", libc::F_SETFL),
    fcntl("F_SETOWN_EX", 15),
    fcntl("F_SETSIG", 10),
    ioctl("PERF_EVENT_IOC_DISABLE", perf::DISABLE),
    ioctl("PERF_EVENT_IOC_ENABLE", perf::ENABLE),
    ioctl("PERF_EVENT_IOC_PERIOD", perf::PERIOD),
    kvm::<kvm_debugregs>("KVM_GET_DEBUGREGS", _IOC_READ, 0xa1),
    kvm::<kvm_lapic_state>("KVM_GET_LAPIC", _IOC_READ, 0x8e),
    kvm::<kvm_msrs>("KVM_GET_MSRS", _IOC_READ | _IOC_WRITE, 0x88),
    kvm::<kvm_regs>("KVM_GET_REGS", _IOC_READ, 0x81),
    kvm::<kvm_sregs>("KVM_GET_SREGS", _IOC_READ, 0x83),
    kvm::<()>("KVM_GET_STATS_FD", _IOC_NONE, 0xce),
    kvm::<()>("KVM_GET_TSC_KHZ", _IOC_NONE, 0xa3),
    kvm::<kvm_vcpu_events>("KVM_GET_VCPU_EVENTS", _IOC_READ, 0x9f),
    kvm::<kvm_xsave>("KVM_GET_XSAVE2", _IOC_READ, 0xcf),
    kvm::<()>("KVM_NMI", _IOC_NONE, 0x9a),
    kvm::<()>("KVM_RUN", _IOC_NONE, 0x80),
    kvm::<kvm_debugregs>("KVM_SET_DEBUGREGS", _IOC_WRITE, 0xa2),
    kvm::<kvm_guest_debug>("KVM_SET_GUEST_DEBUG", _IOC_WRITE, 0x9b),
    kvm::<kvm_msrs>("KVM_SET_MSRS", _IOC_WRITE, 0x89),
    kvm::<kvm_regs>("KVM_SET_REGS", _IOC_WRITE, 0x82),
    kvm::<kvm_sregs>("KVM_SET_SREGS", _IOC_WRITE, 0x84),
    kvm::<kvm_vcpu_events>("KVM_SET_VCPU_EVENTS", _IOC_WRITE, 0xa0),
    kvm::<kvm_msi>("KVM_SIGNAL_MSI", _IOC_WRITE, 0xa5),
];

/// What [`Host::probe`](crate::Host::probe) and [`VmPmu`](crate::VmPmu) need besides.
const SETUP: &[Syscall] = &[
    // The probe reads sysfs, with the first in musl and the second in glibc.
    call("open", libc::SYS_open),
    call("openat", libc::SYS_openat),
    call("rt_sigaction", libc::SYS_rt_sigaction),
    // A recording is measured before it is read, with the first in musl and the second in glibc.
    call("stat", libc::SYS_stat),
    call("statx", libc::SYS_statx),
    fcntl("F_DUPFD_CLOEXEC", libc::F_DUPFD_CLOEXEC),
    // musl sets close-on-exec once more on each descriptor that it opens or duplicates.
    fcntl("F_SETFD", libc::F_SETFD),
    kvm::<()>("KVM_CHECK_EXTENSION", _IOC_NONE, 0x03),
    kvm::<()>("KVM_CREATE_VCPU", _IOC_NONE, 0x41),
    kvm::<()>("KVM_CREATE_VM", _IOC_NONE, 0x01),
    kvm::<kvm_enable_cap>("KVM_ENABLE_CAP", _IOC_WRITE, 0xa3),
    kvm::<kvm_cpuid2>("KVM_GET_SUPPORTED_CPUID", _IOC_READ | _IOC_WRITE, 0x05),
    kvm::<()>("KVM_GET_VCPU_MMAP_SIZE", _IOC_NONE, 0x04),
    kvm::<u64>("KVM_MEMORY_ENCRYPT_OP", _IOC_READ | _IOC_WRITE, 0xba),
    kvm::<kvm_cpuid2>("KVM_SET_CPUID2", _IOC_WRITE, 0x90),
    kvm::<kvm_userspace_memory_region>("KVM_SET_USER_MEMORY_REGION", _IOC_WRITE, 0x46),
    kvm::<kvm_msr_filter>("KVM_X86_SET_MSR_FILTER", _IOC_WRITE, 0xc6),
];

const fn call(name: &'static str, number: libc::c_long) -> Syscall {
    Syscall {
        name,
        number,
        request: None,
    }
}

const fn fcntl(name: &'static str, command: libc::c_int) -> Syscall {
    Syscall {
        request: Some(command.cast_unsigned()),
        ..call(name, libc::SYS_fcntl)
    }
}

const fn ioctl(name: &'static str, request: u32) -> Syscall {
    Syscall {
        request: Some(request),
        ..call(name, libc::SYS_ioctl)
    }
}

/// The request of KVM's that transfers a `T`.
const fn kvm<T>(name: &'static str, direction: u32, number: u32) -> Syscall {
    let size = size_of::<T>() as u32;
    ioctl(name, ioctl_expr(direction, KVMIO, number, size) as u32)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_call_is_listed_twice() {
        let calls = || Thread::Vmm.syscalls();
        let names = BTreeSet::from_iter(calls().map(|call| call.name));
        let numbers = BTreeSet::from_iter(calls().map(|call| (call.number, call.request)));
        assert_eq!([names.len(), numbers.len()], [calls().count(); 2]);
    }

    #[test]
    fn requests_have_the_numbers_in_linuxs_headers() {
        let regs = kvm::<kvm_regs>("KVM_GET_REGS", _IOC_READ, 0x81);
        let signal = fcntl("F_SETSIG", 10);
        assert_eq!(
            [regs.request, signal.request],
            [Some(0x8090_ae81), Some(10)]
        );
        assert_eq!([regs.number, signal.number], [16, 72]);
        assert!([regs, signal].iter().all(|call| VCPU.contains(call)));
    }

    #[test]
    fn ioctl_and_fcntl_are_never_allowed_whole() {
        for call in Thread::Vmm.syscalls() {
            let multiplexed = matches!(call.number, libc::SYS_ioctl | libc::SYS_fcntl);
            assert_eq!(call.request.is_some(), multiplexed, "{}", call.name);
        }
    }
}
