// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Makes a guest of the emulated host exit at once after each interrupt that KVM injects.
//!
//! QEMU 10.0's VMRUN delivers the interrupt, but also leaves its vector as the pending exception. If
//! the CPU pauses before the next exit replaces that, the guest takes the vector again, even with
//! interrupts off. So one BPF program notes each injection, and another then has the CPU interrupt
//! itself just before VMRUN.

use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;

// From <linux/bpf.h>.
const BPF_MAP_CREATE: u32 = 0;
const BPF_PROG_LOAD: u32 = 5;
const BPF_RAW_TRACEPOINT_OPEN: u32 = 17;
const BPF_MAP_TYPE_ARRAY: u32 = 2;
const BPF_PROG_TYPE_RAW_TRACEPOINT: u32 = 17;
const BPF_PSEUDO_MAP_VALUE: u8 = 2;
const BPF_FUNC_GET_CURRENT_PID_TGID: i32 = 14;
const BPF_FUNC_SEND_SIGNAL_THREAD: i32 = 117;

// The opcodes, from RFC 9669.
const ADD_REGISTER: u8 = 0x0f;
const JUMP_IF_EQUAL: u8 = 0x15;
const LOAD_WIDE: u8 = 0x18;
const AND: u8 = 0x57;
const LOAD_BYTE: u8 = 0x71;
const STORE_BYTE: u8 = 0x72;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const MOVE: u8 = 0xb7;

/// A thread's note is a byte, which the low bits of its ID select.
const NOTES: u32 = 4096;

/// Runs in the emulated host, once KVM is loaded. The programs stay as long as this process.
pub fn exit_after_each() -> io::Result<()> {
    let notes = bpf(
        BPF_MAP_CREATE,
        &[pair(BPF_MAP_TYPE_ARRAY, 4), pair(NOTES, 1)],
    )?;
    let note_to_r1 = [
        instruction(CALL, 0, 0, 0, BPF_FUNC_GET_CURRENT_PID_TGID),
        instruction(AND, 0, 0, 0, NOTES as i32 - 1),
        instruction(LOAD_WIDE, 1, BPF_PSEUDO_MAP_VALUE, 0, notes),
        0,
        instruction(ADD_REGISTER, 1, 0, 0, 0),
    ];
    let set_note = [instruction(STORE_BYTE, 1, 0, 0, 1)];
    // Interrupts are off here, so the kernel defers a signal to an interrupt of this CPU. Signal 0
    // then does nothing.
    let interrupt_if_noted = [
        instruction(LOAD_BYTE, 2, 1, 0, 0),
        instruction(JUMP_IF_EQUAL, 2, 0, 3, 0),
        instruction(STORE_BYTE, 1, 0, 0, 0),
        instruction(MOVE, 1, 0, 0, 0),
        instruction(CALL, 0, 0, 0, BPF_FUNC_SEND_SIGNAL_THREAD),
    ];
    let end = [instruction(MOVE, 0, 0, 0, 0), instruction(EXIT, 0, 0, 0, 0)];
    attach(c"kvm_inj_virq", &[&note_to_r1, &set_note, &end])?;
    attach(c"kvm_entry", &[&note_to_r1, &interrupt_if_noted, &end])
}

fn instruction(opcode: u8, destination: u8, source: u8, offset: u16, immediate: i32) -> u64 {
    let registers = u32::from(source << 4 | destination);
    let low = u32::from(offset) << 16 | registers << 8 | u32::from(opcode);
    pair(low, immediate as u32)
}

fn attach(tracepoint: &CStr, parts: &[&[u64]]) -> io::Result<()> {
    let code = parts.concat();
    let attributes = [
        pair(BPF_PROG_TYPE_RAW_TRACEPOINT, code.len() as u32),
        code.as_ptr() as u64,
        c"Apache-2.0 OR BSD-3-Clause".as_ptr() as u64,
    ];
    let program = bpf(BPF_PROG_LOAD, &attributes)?;
    let attributes = [tracepoint.as_ptr() as u64, program as u64];
    bpf(BPF_RAW_TRACEPOINT_OPEN, &attributes).map(drop)
}

/// Two 32-bit fields in a row.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(second) << 32 | u64::from(first)
}

/// Makes an object from the leading fields of `union bpf_attr`. Its descriptor is never closed.
fn bpf(command: u32, attributes: &[u64]) -> io::Result<RawFd> {
    let size = size_of_val(attributes);
    // SAFETY: With these leading fields alone, the three commands only read memory.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size) } {
        -1 => Err(io::Error::last_os_error()),
        descriptor => Ok(descriptor as RawFd),
    }
}
