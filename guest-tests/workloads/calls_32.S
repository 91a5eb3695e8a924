// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// A 32-bit program. Each round spins, then calls getpid by INT 0x80 and through the vDSO.
//
// It runs 20 rounds, or 20,000 if it has an argument. It retires 13 instructions, 3 for each
// variable in its environment, 2,007 in each round, and those of the vDSO.

.code32
.section .note.GNU-stack, "", @progbits
.text
.globl _start
.type _start, @function
_start:
    mov (%esp), %eax
    lea 8(%esp,%eax,4), %esi
3:  add $4, %esi
    cmpl $0, -4(%esi)
    jne 3b
    mov 4(%esi), %esi       // Linux starts the auxiliary vector with the vDSO's entry.
    mov $20, %edi
    mov $20000, %ecx
    dec %eax
    cmovnz %ecx, %edi
1:  mov $1000, %ecx
2:  dec %ecx
    jnz 2b
    mov $20, %eax
    int $0x80
    mov $20, %eax
    call *%esi
    dec %edi
    jnz 1b
    xor %ebx, %ebx
    mov $1, %eax
    int $0x80
.size _start, . - _start
