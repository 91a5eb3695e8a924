// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A child process under ptrace, which stands in for a vCPU in tests against the real CPU.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use crate::guest::{Cpu, Fault, Paging, Physical, Vcpu};
use crate::sample::{Registers, Ring};
use crate::spec::x86::{
    EFER_LMA, PAGE_SIZE, PTE_NO_EXECUTE, PTE_PRESENT, PTE_USER, PTE_WRITABLE, RFLAGS_TF,
};

const NT_X86_XSTATE: usize = 0x202;
/// Physical addresses equal linear ones. Above them lie page tables that are made up as they are
/// read: an address has the table's level from this bit up, and the linear bits that led to it.
const LEVEL_SHIFT: u32 = 48;

pub(crate) struct Tracee {
    pid: libc::pid_t,
    alive: bool,
    memory: File,
    /// Each mapping, with its `PTE_*` bits.
    maps: Vec<(Range<u64>, u64)>,
    pages: RefCell<HashMap<u64, Option<Vec<u8>>>>,
    regs: libc::user_regs_struct,
    cpu: Cpu,
}

fn general(r: &mut libc::user_regs_struct) -> [&mut u64; 16] {
    [
        &mut r.rax, &mut r.rcx, &mut r.rdx, &mut r.rbx, &mut r.rsp, &mut r.rbp, &mut r.rsi,
        &mut r.rdi, &mut r.r8, &mut r.r9, &mut r.r10, &mut r.r11, &mut r.r12, &mut r.r13,
        &mut r.r14, &mut r.r15,
    ]
}

/// Where the halves of a YMM register lie in an XSAVE area.
fn halves(number: usize) -> [Range<usize>; 2] {
    [160, 576].map(|base| base + 16 * number..base + 16 * (number + 1))
}

impl Tracee {
    /// Starts `command`, and stops it at its first instruction.
    pub(crate) fn spawn(command: &mut Command) -> io::Result<Self> {
        // SAFETY: the request takes no pointer, and a system call is safe after a fork.
        let trace_me = || match unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
        // SAFETY: as above.
        unsafe { command.pre_exec(trace_me) };
        let pid = command.stdout(Stdio::null()).spawn()?.id().cast_signed();
        let path = format!("/proc/{pid}/mem");
        let mut tracee = Self {
            pid,
            alive: true,
            memory: File::open("/dev/null")?,
            maps: Vec::new(),
            pages: RefCell::default(),
            // SAFETY: the registers are plain data, for which zero is valid.
            regs: unsafe { mem::zeroed() },
            cpu: Cpu::default(),
        };
        tracee.wait();
        tracee.memory = File::options().read(true).write(true).open(path)?;
        tracee.read_maps();
        Ok(tracee)
    }

    fn request<T>(&self, request: impl Into<i64>, address: usize, data: *mut T) {
        // SAFETY: each caller passes null, or a live value of the type that its request takes.
        let result =
            unsafe { libc::syscall(libc::SYS_ptrace, request.into(), self.pid, address, data) };
        assert!(result == 0, "ptrace: {}", io::Error::last_os_error());
    }

    /// The signal that stopped the process, or `None` if it has ended.
    fn wait(&mut self) -> Option<i32> {
        let mut status = 0;
        // SAFETY: the pointer is to a live integer.
        assert_eq!(unsafe { libc::waitpid(self.pid, &mut status, 0) }, self.pid);
        self.alive = libc::WIFSTOPPED(status);
        self.alive.then(|| {
            let mut regs = self.regs;
            self.request(libc::PTRACE_GETREGS, 0, &mut regs);
            self.take_in(regs);
            libc::WSTOPSIG(status)
        })
    }

    fn take_in(&mut self, regs: libc::user_regs_struct) {
        self.pages.get_mut().clear();
        self.regs = regs;
        self.cpu = Cpu {
            registers: Registers {
                general: general(&mut self.regs).map(|value| *value),
                rflags: regs.eflags & !RFLAGS_TF,
            },
            rip: regs.rip,
            ring: Ring::User,
            bitness: 64,
            fs_base: regs.fs_base,
            gs_base: regs.gs_base,
            paging: Paging {
                cr3: 4 << LEVEL_SHIFT,
                efer: EFER_LMA,
                ..Paging::default()
            },
            ..Cpu::default()
        };
    }

    pub(crate) fn pid(&self) -> libc::pid_t {
        self.pid
    }

    pub(crate) fn read_maps(&mut self) {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid)).unwrap();
        let parse = |line: &str| {
            let words: Vec<_> = line.split([' ', '-']).take(2).collect();
            let [start, end] = [0, 1].map(|word| u64::from_str_radix(words[word], 16).unwrap());
            let rights = line.split(' ').nth(1).unwrap();
            let bit = |right, bit| if rights.contains(right) { bit } else { 0 };
            let bits = bit('r', PTE_PRESENT) | bit('w', PTE_WRITABLE) | bit('x', PTE_NO_EXECUTE);
            (start..end, bits ^ PTE_NO_EXECUTE | PTE_USER)
        };
        self.maps = maps.lines().map(parse).collect();
    }

    /// Runs one instruction, with all its repeats. Returns the signal, which is SIGTRAP if it
    /// retired, or `None` if the process has ended.
    pub(crate) fn step(&mut self, repeats: bool) -> Option<i32> {
        let rip = self.cpu.rip;
        loop {
            self.request(libc::PTRACE_SINGLESTEP, 0, ptr::null_mut::<()>());
            let signal = self.wait();
            if !repeats || signal != Some(libc::SIGTRAP) || self.cpu.rip != rip {
                return signal;
            }
        }
    }

    /// Lets the process run up to its next signal, and returns that.
    pub(crate) fn resume(&mut self) -> Option<i32> {
        self.request(libc::PTRACE_CONT, 0, ptr::null_mut::<()>());
        self.wait()
    }

    /// Lets the process run for about `time`. Returns whether it is still there.
    pub(crate) fn run_for(&mut self, time: Duration) -> bool {
        self.request(libc::PTRACE_CONT, 0, ptr::null_mut::<()>());
        thread::sleep(time);
        self.signal(libc::SIGSTOP);
        self.wait().is_some()
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the process is our child, and has not been reaped.
        unsafe { libc::kill(self.pid, signal) };
    }

    pub(crate) fn set(&mut self, rip: u64, registers: &Registers, gs_base: u64) {
        let mut regs = self.regs;
        for (register, value) in general(&mut regs).into_iter().zip(registers.general) {
            *register = value;
        }
        (regs.rip, regs.eflags, regs.gs_base) = (rip, registers.rflags, gs_base);
        // No system call is to be restarted.
        regs.orig_rax = u64::MAX;
        self.request(libc::PTRACE_SETREGS, 0, &mut regs);
        self.take_in(regs);
    }

    /// Makes the process map `range` with the `PROT_*` bits of `protection`.
    pub(crate) fn map(&mut self, range: Range<u64>, protection: i32) {
        let (rip, mut registers) = (self.cpu.rip, self.cpu.registers);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        for (number, value) in [
            (0, libc::SYS_mmap as u64),
            (7, range.start),
            (6, range.end - range.start),
            (2, protection as u64),
            (10, flags as u64),
            (9, 0),
        ] {
            registers.general[number] = value;
        }
        self.write(rip, &[0x0f, 0x05]).unwrap();
        self.set(rip, &registers, 0);
        self.step(false);
        assert_eq!(self.cpu.registers.general[0], range.start);
        self.read_maps();
    }

    fn transfer_xsave(&self, request: impl Into<i64>, area: &mut Vec<u8>) {
        let mut vector = libc::iovec {
            iov_base: area.as_mut_ptr().cast(),
            iov_len: area.len(),
        };
        self.request(request, NT_X86_XSTATE, &mut vector);
        area.truncate(vector.iov_len);
    }

    pub(crate) fn xsave(&self) -> Vec<u8> {
        let mut area = vec![0; 16384];
        self.transfer_xsave(libc::PTRACE_GETREGSET, &mut area);
        area
    }

    pub(crate) fn ymm(&self) -> [[u8; 32]; 16] {
        let area = self.xsave();
        std::array::from_fn(|number| {
            halves(number)
                .map(|half| &area[half])
                .concat()
                .try_into()
                .unwrap()
        })
    }

    /// Loads `ymm`, and the rest of the floating-point state from `area`.
    pub(crate) fn set_ymm(&self, mut area: Vec<u8>, ymm: &[[u8; 32]; 16]) {
        for (number, bytes) in ymm.iter().enumerate() {
            for (half, bytes) in halves(number).into_iter().zip(bytes.chunks(16)) {
                area[half].copy_from_slice(bytes);
            }
        }
        // XSTATE_BV: x87, SSE and AVX are in use.
        area[512] |= 7;
        self.transfer_xsave(libc::PTRACE_SETREGSET, &mut area);
    }

    fn table_entry(&self, address: u64) -> u64 {
        let level = (address >> LEVEL_SHIFT) - 1;
        let next = (address & ((1 << LEVEL_SHIFT) - 1)) / 8 * PAGE_SIZE;
        if level > 0 {
            return level << LEVEL_SHIFT | next | PTE_PRESENT | PTE_WRITABLE | PTE_USER;
        }
        let mapping = self.maps.iter().find(|(range, _)| range.contains(&next));
        mapping.map_or(0, |(_, bits)| next | bits)
    }
}

impl Physical for Tracee {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        if address >> LEVEL_SHIFT != 0 {
            bytes.copy_from_slice(&self.table_entry(address).to_le_bytes());
            return Ok(());
        }
        let (offset, mut pages) = (address % PAGE_SIZE, self.pages.borrow_mut());
        let page = pages.entry(address - offset).or_insert_with(|| {
            let mut page = vec![0; PAGE_SIZE as usize];
            let read = self.memory.read_exact_at(&mut page, address - offset);
            read.is_ok().then_some(page)
        });
        bytes.copy_from_slice(
            &page.as_ref().ok_or(Fault::NotRam)?[offset as usize..][..bytes.len()],
        );
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.pages.borrow_mut().clear();
        (self.memory.write_all_at(bytes, address)).map_err(|_| Fault::NotRam)
    }
}

impl Vcpu for Tracee {
    fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    fn physical(&self) -> &dyn Physical {
        self
    }

    fn msr(&self, _: u32) -> Option<u64> {
        None
    }

    fn xmm(&self) -> Option<[u128; 16]> {
        None
    }

    fn tsc(&self) -> Option<u64> {
        None
    }

    fn is_traceable(&self) -> bool {
        true
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        while self.alive {
            self.signal(libc::SIGKILL);
            self.wait();
        }
    }
}
