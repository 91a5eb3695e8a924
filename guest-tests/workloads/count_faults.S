// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Takes two page faults on each of 100 pages. A faulting instruction retires once.

#include "known.h"

known instructions=505, syscalls=1, branches=100, conditional=100, taken=99, loads=100, stores=100

function _start
    mov $pages, %esi
    mov $100, %ebx
1:  mov (%rsi), %eax        // Maps the zero page.
    mov %bl, (%rsi,%rax)    // Copies it.
    add $4096, %rsi
    dec %ebx
    jnz 1b
    exit
end _start

.bss
.balign 4096
pages:
    .skip 100 * 4096
