// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Branches on a word that a child keeps changing, in a way that leaves no trace in any register.
//
// With an argument it is that child, and never ends. Both map the file on standard input. The
// other writes, as 8 bytes, how many times it took the longer way, and retires FIXED instructions
// and 2 more for each of those.

#include "known.h"

#define ROUNDS 500

.set known_fixed, 22 + 4 * ROUNDS

function _start
    xor %edi, %edi
    mov $4096, %esi
    mov $3, %edx // PROT_READ | PROT_WRITE
    mov $1, %r10d // MAP_SHARED
    xor %r8d, %r8d
    xor %r9d, %r9d
    system_call __NR_mmap
    cmpl $1, (%rsp)
    jne writer
    mov $ROUNDS, %ecx
    // Touching both pages first keeps faults out of the race.
    movq $0, longer
    mov (%rax), %edx
    xor %edx, %edx
1:  testl $1, (%rax)
    jz 2f
    incq longer
    nop
2:  dec %ecx
    jnz 1b
    mov $1, %edi
    mov $longer, %esi
    mov $8, %edx
    system_call __NR_write
    exit
end _start

function writer
    incl (%rax)
    jmp writer
end writer

.lcomm longer, 8
