// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Copies 1,000 bytes with `rep movsb`, ten times. A single step stops after each byte.

#include "known.h"

known instructions=64, syscalls=1, branches=10, conditional=10, taken=9, loads=10, stores=10

function _start
    mov $10, %ebx
1:  mov $source, %esi
    mov $destination, %edi
    mov $1000, %ecx
    rep movsb
    dec %ebx
    jnz 1b
    exit
end _start

.lcomm source, 1000
.lcomm destination, 1000
