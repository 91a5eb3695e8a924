// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Macros for the workloads in assembly, whose every instruction is known.

#include <asm/unistd.h>

// Declares what a whole run retires in ring 3, children included, as symbols named known_*.
//
// Branches are near branches, taken or not, so SYSCALL is not one. Loads and stores are the
// instructions that make any: a call stores, a return loads, and a REP string counts once.
.macro known instructions, syscalls, branches, conditional, taken, calls=0, returns=0, loads=0, stores=0
    .set known_instructions, \instructions
    .set known_syscalls, \syscalls
    .set known_branches, \branches
    .set known_conditional, \conditional
    .set known_taken, \taken
    .set known_calls, \calls
    .set known_returns, \returns
    .set known_loads, \loads
    .set known_stores, \stores
.endm

// Two instructions.
.macro system_call number
    mov $\number, %eax
    syscall
.endm

// Ends the thread with status 0, in three instructions.
.macro exit
    xor %edi, %edi
    system_call __NR_exit
.endm

// 1 + 2 * rounds instructions, with `rounds` conditional branches. All but the last are taken.
.macro spin rounds
    mov $\rounds, %ecx
.Lspin\@:
    dec %ecx
    jnz .Lspin\@
.endm

.macro function name
    .globl \name
    .type \name, @function
\name:
.endm

.macro end name
    .size \name, . - \name
.endm

.section .note.GNU-stack, "", @progbits
.text
