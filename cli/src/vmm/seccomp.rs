// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The seccomp filter of the vCPU threads: the library's published list, and the VMM's own few.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long, c_void};
use std::io::{Cursor, Write};

use anyhow::{Context, Result};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use vm_pmu::Thread;
use vmm_sys_util::signal::register_signal_handler;

use crate::exit;

const OWN_CALLS: &[c_long] = &[
    // Devices and the log.
    libc::SYS_ppoll,
    libc::SYS_read,
    libc::SYS_write,
    // The allocator.
    libc::SYS_brk,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    // The end of a thread, and of the process.
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_rt_sigprocmask,
    libc::SYS_sigaltstack,
];

/// The request by which the file systems interrupt.
const KVM_IRQ_LINE: u32 = 0x4008_ae61;

/// A compiled filter.
pub struct Filter(BpfProgram);

impl Filter {
    /// Compiles the filter, and makes a violation end the process with one line.
    pub fn new() -> Result<Self> {
        let mut rules = BTreeMap::from_iter(OWN_CALLS.iter().map(|&number| (number, Vec::new())));
        let calls = Thread::Vcpu
            .syscalls()
            .map(|call| (call.number, call.request));
        for (number, request) in calls.chain([(libc::SYS_ioctl, Some(KVM_IRQ_LINE))]) {
            let requests = rules.entry(number).or_default();
            if let Some(request) = request {
                let (length, equal) = (SeccompCmpArgLen::Dword, SeccompCmpOp::Eq);
                let condition = SeccompCondition::new(1, length, equal, request.into())?;
                requests.push(SeccompRule::new(vec![condition])?);
            }
        }
        let (others, listed) = (SeccompAction::Trap, SeccompAction::Allow);
        let filter = SeccompFilter::new(rules, others, listed, TargetArch::x86_64)?;
        register_signal_handler(libc::SIGSYS, report_violation)?;
        // Before glibc first shrinks a thread's heap, it opens a file in /proc.
        #[cfg(target_env = "gnu")]
        // SAFETY: `mallopt` takes any value at any time.
        unsafe {
            libc::mallopt(libc::M_TRIM_THRESHOLD, -1)
        };
        Ok(Self(filter.try_into()?))
    }

    /// Confines the calling thread for the rest of its life.
    pub fn apply(&self) -> Result<()> {
        seccompiler::apply_filter(&self.0)
            .context("cannot apply the seccomp filter, which --no-seccomp leaves out")
    }
}

extern "C" fn report_violation(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: The handler has SA_SIGINFO, so its third argument is a `ucontext_t`.
    let registers = unsafe { (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    // Seccomp leaves the call's number and arguments in their registers.
    let [number, request] = [libc::REG_RAX, libc::REG_RSI].map(|name| registers[name as usize]);
    let mut line = Cursor::new([0; 160]);
    // The line fits, and there would be nowhere to report that it does not.
    let _ = writeln!(
        line,
        "vm-pmu: the seccomp filter stopped system call {number}, with second argument {:#x}, on \
         a vCPU thread; --no-seccomp runs without it",
        request as u32
    );
    // SAFETY: The buffer holds that many bytes, and both calls are safe in a signal handler.
    unsafe {
        let text = line.get_ref().as_ptr().cast();
        libc::write(libc::STDERR_FILENO, text, line.position() as usize);
        libc::_exit(exit::FAILED.into());
    }
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::process::Command;

    use super::*;

    const CHILD: &str = "VM_PMU_TEST_VIOLATION";

    #[test]
    fn an_unlisted_request_ends_the_process_with_one_line() {
        if env::var_os(CHILD).is_some() {
            Filter::new().unwrap().apply().unwrap();
            // SAFETY: The descriptor is invalid, so the call could do nothing.
            unsafe { libc::ioctl(-1, libc::FIOCLEX) };
            return;
        }
        let output = Command::new(env::current_exe().unwrap())
            .arg("an_unlisted_request")
            .env(CHILD, "1")
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(125));
        assert_eq!(
            String::from_utf8_lossy(&output.stderr),
            "vm-pmu: the seccomp filter stopped system call 16, with second argument 0x5451, on a \
             vCPU thread; --no-seccomp runs without it\n"
        );
    }
}
