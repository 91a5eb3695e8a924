// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Spins in planted() with the values of the known_* symbols in RAX, R15 and both halves of XMM0.

#include "known.h"

.set known_ax, 0x1122334455667788
.set known_r15, 0x0fedcba987654321
.set known_xmm0_low, 0x0123456789abcdef
.set known_xmm0_high, 0x5a5a5a5aa5a5a5a5

function _start
    movabs $known_xmm0_high, %rax
    push %rax
    movabs $known_xmm0_low, %rax
    push %rax
    movdqu (%rsp), %xmm0
    movabs $known_ax, %rax
    movabs $known_r15, %r15
    call planted
    exit
end _start

function planted
    spin 100000000
    ret
end planted
