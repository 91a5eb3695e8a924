// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Loads, stores, calls, returns and jumps, in numbers that tell the events apart.

#include "known.h"

known instructions=8504, syscalls=1, branches=3500, conditional=1000, taken=2999, calls=1000, returns=1000, loads=3000, stores=2500

function _start
    mov $500, %ebx
1:  mov word(%rip), %rax
    add word+8(%rip), %rax
    mov %rax, word+16(%rip)
    incq word(%rip)         // Loads and stores.
    lea word(%rip), %rdx    // Does neither.
    nopl (%rdx)             // Does neither.
    push %rax
    pop %rax
    call leaf
    call leaf
    jmp 2f
    ud2
2:  test %ebx, %ebx
    jz 3f                   // Never taken.
    dec %ebx
    jnz 1b
    exit
3:  ud2
end _start

function leaf
    ret
end leaf

.lcomm word, 24
