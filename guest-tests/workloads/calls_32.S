// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// A 32-bit program. Each round spins, then calls getpid by INT 0x80 and through the vDSO, if any.
//
// It runs 20 rounds, or 40,000 if it has an argument. It retires 16 instructions, 3 for each variable
// in its environment, 2,007 in each round, and those of the vDSO or of `no_vdso`.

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
    cmpl $32, (%esi)        // Linux starts the auxiliary vector with AT_SYSINFO.
    mov $no_vdso, %ecx
    cmove 4(%esi), %ecx
    mov %ecx, %esi
    mov $20, %edi
    mov $40000, %ecx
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
no_vdso:
    int $0x80
    ret
.size _start, . - _start
