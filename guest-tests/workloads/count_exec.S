// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Executes itself with one argument, and then spins. Start it by its path, not through PATH.

#include "known.h"

known instructions=2014, syscalls=2, branches=1002, conditional=1002, taken=1000, loads=3, stores=1

function _start
    cmpq $1, (%rsp)         // argc
    jne 1f
    mov 8(%rsp), %rdi
    mov %rdi, arguments(%rip)
    mov $arguments, %esi
    xor %edx, %edx
    system_call __NR_execve
    ud2
1:  spin 1000
    exit
end _start

.data
arguments:
    .quad 0, again, 0
again:
    .asciz "again"
