// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Mixes a checksum through calls, indirect branches and flags that live across them, while a timer's
// signal comes at any instruction. It writes the checksum and the number of signals, as quadwords.
//
// It retires `known_fixed` instructions, and 4 for each signal.

#include <sys/syscall.h>

#define ROUNDS 3000000
#define SIGALRM 14
#define SA_RESTORER 0x04000000

.section .note.GNU-stack, "", @progbits
.globl known_fixed
.set known_fixed, 27 + 13 * ROUNDS

.data
action: .quad handler, SA_RESTORER, restorer, 0
timer: .quad 0, 5000, 0, 5000
blocked: .quad -1
results: .quad 0, 0

.text
.globl _start
_start:
    mov $SYS_rt_sigaction, %eax
    mov $SIGALRM, %edi
    mov $action, %esi
    xor %edx, %edx
    mov $8, %r10d
    syscall
    mov $SYS_setitimer, %eax
    xor %edi, %edi
    mov $timer, %esi
    syscall

    mov $ROUNDS, %ebx
    mov $1, %eax
    xor %ecx, %ecx
    mov $mix, %ebp
1:  add %rax, %rcx
    call *%rbp
    adc %rcx, %rax
    call mix
    adc %rbx, %rcx
    dec %ebx
    jnz 1b
    mov %rax, results(%rip)

    mov $SYS_rt_sigprocmask, %eax
    xor %edi, %edi
    mov $blocked, %esi
    syscall
    mov $SYS_write, %eax
    mov $1, %edi
    mov $results, %esi
    mov $16, %edx
    syscall
    mov $SYS_exit, %eax
    xor %edi, %edi
    syscall

mix:
    lea 1(%rax,%rax,4), %rax
    bswap %rax
    ret

handler:
    incq results + 8(%rip)
    ret

restorer:
    mov $SYS_rt_sigreturn, %eax
    syscall
