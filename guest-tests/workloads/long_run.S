// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// A loop that is slow to follow, as each round enters the kernel. It outlasts many migrations.

#include "known.h"

known instructions=24004, syscalls=3001, branches=9000, conditional=3000, taken=8999, calls=3000, returns=3000, loads=6000, stores=6000

function _start
    mov $3000, %ebx
1:  incq word(%rip)
    call leaf
    system_call __NR_getpid
    nop
    dec %ebx
    jnz 1b
    exit
end _start

function leaf
    ret
end leaf

.lcomm word, 8
