// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Sends itself 50 signals, whose handler spins.

#include "known.h"

#define SIGUSR1 10
#define SA_RESTORER 0x04000000

known instructions=1513, syscalls=103, branches=600, conditional=550, taken=549, returns=50, loads=50

function _start
    mov $SIGUSR1, %edi
    mov $action, %esi
    xor %edx, %edx
    mov $8, %r10d
    system_call __NR_rt_sigaction
    system_call __NR_getpid
    mov %eax, %edi
    mov $50, %ebx
1:  mov $SIGUSR1, %esi
    system_call __NR_kill
    dec %ebx
    jnz 1b
    exit
end _start

function handler
    nop
    spin 10
    ret
end handler

function restorer
    system_call __NR_rt_sigreturn
end restorer

.data
action:
    .quad handler, SA_RESTORER, restorer, 0
