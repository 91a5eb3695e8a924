// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Makes 500 system calls in pairs, with only one instruction between the two.

#include "known.h"

known instructions=1504, syscalls=501, branches=250, conditional=250, taken=249

function _start
    mov $250, %ebx
1:  system_call __NR_getpid
    system_call __NR_sched_yield
    dec %ebx
    jnz 1b
    exit
end _start
