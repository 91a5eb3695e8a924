// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Reaches leaf() by two call chains without frame pointers, and sleeps in the middle of each:
//
//     _start > first > middle > leaf
//     _start > second > middle > middle_inner > leaf
//
// The sleep switches the task out while calls are outstanding.

#include "known.h"

known instructions=40644, syscalls=41, branches=20340, conditional=20060, taken=20279, calls=140, returns=140, loads=140, stores=140

function _start
    mov $20, %ebx
1:  call first
    call second
    dec %ebx
    jnz 1b
    exit
end _start

function first
    xor %ebp, %ebp
    call middle
    ret
end first

function second
    mov $1, %ebp
    call middle
    ret
end second

function middle
    mov $millisecond, %edi
    xor %esi, %esi
    system_call __NR_nanosleep
    test %ebp, %ebp
    jnz 1f
    call leaf
    ret
1:  call middle_inner
    ret
end middle

function middle_inner
    call leaf
    ret
end middle_inner

function leaf
    spin 500
    ret
end leaf

.section .rodata
millisecond:
    .quad 0, 1000000
