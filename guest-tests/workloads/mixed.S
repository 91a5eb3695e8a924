// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Alternates between a tight loop and branchy code, both shorter than a branch stack's lead.
//
// A tracer that samples where a stack is full, or where stopping is cheap, gets their shares wrong.

	.text
	.globl _start
	.type _start, @function
_start:
	imul	$3000, (%rsp), %ebx	// Rounds for each word of the command line.
	mov	$1, %r12d
1:	call	tight
	call	straight
	call	branchy
	dec	%ebx
	jnz	1b
	mov	$60, %eax
	xor	%edi, %edi
	syscall
	.size _start, . - _start

// A taken branch in every two instructions, and no address that is reached only once.
	.type tight, @function
tight:
	mov	$40, %ecx
1:	dec	%ecx
	jnz	1b
	ret
	.size tight, . - tight

	.type straight, @function
straight:
	.rept	120
	add	%r12, %rax
	.endr
	ret
	.size straight, . - straight

// Branches on the bits of a pseudo-random number.
	.type branchy, @function
branchy:
	imul	$1664525, %r12d, %r12d
	add	$1013904223, %r12d
	mov	%r12d, %eax
	.rept	20
	add	%eax, %eax
	jc	1f
	inc	%rdx
	xor	%rdx, %rsi
1:
	.endr
	ret
	.size branchy, . - branchy

	.section .note.GNU-stack, "", @progbits
