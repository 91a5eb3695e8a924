// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// A loop that is slow to follow, as each round enters the kernel. It outlasts many migrations.

#include "known.h"

known instructions=8004, syscalls=1001, branches=3000, conditional=1000, taken=2999, calls=1000, returns=1000, loads=2000, stores=2000

function _start
    mov $1000, %ebx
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
