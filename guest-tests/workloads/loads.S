// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//
// A loop with one load and two taken branches, for scripted records to describe. It maps two pages
// at 0x10000000, and loads only from the first word of the second.

        .globl  _start, load, forth, count, back
        .text
_start: mov     $9, %eax                // mmap
        mov     $0x10000000, %edi
        mov     $0x2000, %esi
        mov     $3, %edx                // PROT_READ | PROT_WRITE
        mov     $0x8032, %r10d          // MAP_POPULATE | MAP_ANONYMOUS | MAP_FIXED | MAP_PRIVATE
        mov     $-1, %r8
        xor     %r9d, %r9d
        syscall
        lea     0x1000(%rax), %rbx
        mov     $60000000, %ecx
load:   mov     (%rbx), %rax
forth:  jmp     count
        nop
count:  dec     %ecx
back:   jnz     load
        mov     $60, %eax               // exit
        xor     %edi, %edi
        syscall

        .section .note.GNU-stack, "", @progbits
