// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A process that runs the probe's known guest, for tests against Linux's real PMU drivers.
//!
//! Like a vCPU, it stands still unless it is run, a signal stops it, and so do its OUT and its RDPMC.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, io, mem};

use super::tracee::Tracee;
use crate::counting::hardware::{CountedThread, KnownGuest, Lap};
use crate::guest::{Physical, Vcpu};
use crate::spec::x86::PAGE_SIZE;
use crate::sys::Kick;

/// Two places for a loop, and two for its data.
pub(crate) const CODE: [u64; 2] = [0x1000_0000, 0x1000_1000];
pub(crate) const DATA: [u64; 2] = [0x2000_0000, 0x2000_1000];

/// Why it has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Kick,
    /// It stands after the instruction, which has not retired.
    Rdpmc,
    Out,
}

pub(crate) struct StandIn {
    pub(crate) tracee: Tracee,
    /// These tests take every counter, and change the kernel's settings.
    _alone: MutexGuard<'static, ()>,
}

impl StandIn {
    pub(crate) fn new() -> Self {
        static PMU: Mutex<()> = Mutex::new(());
        let _alone = PMU.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tracee = Tracee::spawn(&mut Command::new(env::current_exe().unwrap())).unwrap();
        for (pages, right) in [(CODE, libc::PROT_EXEC), (DATA, libc::PROT_WRITE)] {
            tracee.map(pages[0]..pages[1] + PAGE_SIZE, libc::PROT_READ | right);
            // No page fault is to be counted.
            for page in pages {
                tracee.write(page, &[0]).unwrap();
            }
        }
        Self { tracee, _alone }
    }

    pub(crate) fn kick(&self) -> Kick {
        let (thread, signal) = (self.tracee.pid(), libc::SIGURG);
        Kick { thread, signal }
    }

    /// Puts it at the start of `lap`.
    pub(crate) fn start(&mut self, lap: Lap, code: u64, data: u64) {
        self.tracee.write(code, lap.of.code()).unwrap();
        self.tracee.set(code, &lap.registers(data), 0);
    }

    /// The rounds of its lap that are left.
    pub(crate) fn rounds_left(&self) -> u64 {
        self.tracee.cpu().registers.general[6]
    }

    pub(crate) fn resume(&mut self) -> Exit {
        let signal = self.tracee.resume();
        let (cpu, mut opcode) = (*self.tracee.cpu(), [0; 2]);
        self.tracee.read(cpu.rip, &mut opcode).unwrap();
        match (signal, opcode) {
            (Some(libc::SIGURG), _) => Exit::Kick,
            (Some(libc::SIGSEGV), [0xe6, _]) => Exit::Out,
            (Some(libc::SIGSEGV), [0x0f, 0x33]) => {
                self.tracee.set(cpu.rip + 2, &cpu.registers, 0);
                Exit::Rdpmc
            }
            _ => panic!("signal {signal:?} at {:#x}", cpu.rip),
        }
    }
}

impl KnownGuest for StandIn {
    fn thread(&self) -> CountedThread {
        CountedThread::standing_in(self.tracee.pid(), None)
    }

    fn run(&mut self, lap: Lap) -> io::Result<Option<u64>> {
        self.start(lap, CODE[0], DATA[0]);
        while self.resume() != Exit::Out {}
        Ok(None)
    }
}

/// Retires two instructions for each of `rounds` on the calling thread, one of them a branch.
pub(crate) fn spin(rounds: u64) {
    // SAFETY: the loop changes only its own register and the flags.
    unsafe { std::arch::asm!("2: dec {0}", "jnz 2b", inout(reg) rounds.max(1) => _) };
}

/// Lets `thread` run only on `cpu`. Zero is the calling one.
pub(crate) fn pin(thread: libc::pid_t, cpu: usize) {
    // SAFETY: the set is plain data, for which zero is valid, and the call gets its size.
    let result = unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(thread, size_of_val(&set), &set)
    };
    assert_eq!(result, 0, "CPU {cpu}: {}", io::Error::last_os_error());
}

/// Takes all capabilities from the calling thread, or gives back those that it is permitted.
pub(crate) fn set_capable(capable: bool) {
    const VERSION_3: u32 = 0x2008_0522;
    // Each half has the effective, the permitted and the inheritable set.
    let (mut header, mut halves) = ([VERSION_3, 0], [[0_u32; 3]; 2]);
    // SAFETY: both arrays are live, and have the layouts that capget(2) gives.
    let results = unsafe {
        let got = libc::syscall(libc::SYS_capget, &mut header, &mut halves);
        (halves.iter_mut()).for_each(|half| half[0] = half[1] * u32::from(capable));
        [got, libc::syscall(libc::SYS_capset, &mut header, &halves)]
    };
    assert_eq!(results, [0; 2]);
}
