// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Takes every kind of near branch in an irregular order that is the same on each run, so a stack
// of 32 seldom fits more than one place in its history.
//
// It runs 500 rounds, or 5 million when given any argument.

#include "known.h"

// Tests the next bit of a pseudo-random sequence, and puts it in EAX.
.macro next_bit
    imul $1664525, %r12d
    add $1013904223, %r12d
    mov %r12d, %eax
    shr $31, %eax
.endm

function _start
    mov $500, %ebx
    mov $5000000, %eax
    cmpq $1, (%rsp)         // argc
    cmovne %eax, %ebx
    mov $1, %r12d
round:
    next_bit
    jz 1f
    call outer
1:  next_bit
    jz 2f
    call first
2:  next_bit
    call *functions(,%rax,8)
    next_bit
    jmp *labels(,%rax,8)
left:
    jmp 3f
right:
    jmp 3f
    ud2
3:  dec %ebx
    jnz round
    exit
end _start

function outer
    call second
    ret
end outer

function first
    ret
end first

function second
    nop
    ret
end second

.section .rodata
functions:
    .quad first, second
labels:
    .quad left, right
