// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Forks a child that spins, and waits for it.

#include "known.h"

known instructions=2019, syscalls=4, branches=1002, conditional=1002, taken=1000

function _start
    system_call __NR_fork
    test %eax, %eax
    jz child
    mov %eax, %edi
    xor %esi, %esi
    xor %edx, %edx
    xor %r10d, %r10d
    system_call __NR_wait4
    exit
end _start

function child
    spin 1000
    exit
end child
