// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// The programs that the cases measure, each with a table of what is known about it.
//
// Each takes a number of rounds. It enables the process's events with one system call and disables
// them with another, so in ring 3 they see the rounds, then the three instructions of `stop`.

.macro prctl option
    mov edi, \option
    mov eax, 157
    syscall
.endm

.macro start
    mov rdx, rdi
    prctl 32
.endm

.macro stop
    prctl 31
.endm

.macro symbol name
    .globl \name
    .hidden \name
\name:
.endm

// Opens a table, as a pointer and a length. Its rows have four words.
.macro table name
    .pushsection .data.rel.ro.vm_pmu_tables, "aw"
    .balign 8
    symbol \name
    .quad \name + 16, (\name\()_end - \name - 16) / 32
    .popsection
.endm

.macro table_end name
    .pushsection .data.rel.ro.vm_pmu_tables, "aw"
\name\()_end:
    .popsection
.endm

// A row that starts with the address of the next instruction.
.macro row b, c=0, d=0
.Lrow\@:
    .pushsection .data.rel.ro.vm_pmu_tables, "aw"
    .quad .Lrow\@, \b, \c, \d
    .popsection
.endm

.pushsection .data.vm_pmu_programs, "aw"
.balign 64
.Lcells:
.irp value, 1, 2, 4, 0, 0
    .quad \value
    .skip 56
.endr
.Ltraps:
    .quad 0
.popsection

.pushsection .text.vm_pmu_programs, "ax"

// A round is nine instructions, one of them a branch. Rows: RAX afterwards, the address loaded
// from, the address stored to.
symbol vm_pmu_spin
    push r15
.irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    mov rax, {MARK} + \number
    movq xmm\number, rax
    punpcklqdq xmm\number, xmm\number
.endr
.irp number, 8, 9, 10, 15
    mov r\number, {MARK} + \number
.endr
    lea rsi, [rip + .Lcells]
    table vm_pmu_spin_table
    start
.Lspin:
    row 1, .Lcells
    mov rax, [rsi]
    row 1, 0, .Lcells+192
    mov [rsi + 192], rax
    row 2, .Lcells+64
    mov rax, [rsi + 64]
    row 3
    mov eax, 3
    row 3, 0, .Lcells+256
    mov [rsi + 256], rax
    row 4, .Lcells+128
    mov rax, [rsi + 128]
    row 5
    mov eax, 5
    row 5
    dec rdx
    row 5
    jnz .Lspin
    row 5
    mov edi, 31
    row 157
    mov eax, 157
    row 157
    syscall
    table_end vm_pmu_spin_table
    pop r15
    ret

// A round takes the seven branches of the table, and no others. Rows: the target, the type as
// PERF_BR_*, the place in the round.
    table vm_pmu_tour_table
symbol vm_pmu_tour_inner
    nop
    row .Lafter_inner, 6, 2
    ret
symbol vm_pmu_tour_outer
    lea rax, [rip + vm_pmu_tour_inner]
    row vm_pmu_tour_inner, 5, 1
    call rax
.Lafter_inner:
    row .Lafter_outer, 6, 3
    ret
symbol vm_pmu_tour
    start
.Ltour:
    row vm_pmu_tour_outer, 4, 0
    call vm_pmu_tour_outer
.Lafter_outer:
    lea rax, [rip + .Lhop]
    row .Lhop, 3, 4
    jmp rax
    ud2
.Lhop:
    row .Lskip, 2, 5
    jmp .Lskip
    ud2
.Lskip:
    dec rdx
    row .Ltour, 1, 6
    jnz .Ltour
    table_end vm_pmu_tour_table
    stop
    ret

// A round takes a branch or not, by the top bit of a linear congruential generator.
symbol vm_pmu_dice
    mov r8, 6364136223846793005
    mov r9d, 1
    start
.Ldice:
    imul r9, r8
    inc r9
    js .Ltails
    nop
.Ltails:
    dec rdx
    jnz .Ldice
    stop
    ret

// A round loads a line that no cache holds.
symbol vm_pmu_miss
    lea rsi, [rip + .Lcells]
    start
.Lmiss:
    clflush [rsi]
    mfence
    mov rax, [rsi]
    mfence
    dec rdx
    jnz .Lmiss
    stop
    ret

// A round is a system call, getppid.
symbol vm_pmu_calls
    start
.Lcalls:
    mov eax, 110
    syscall
    dec rdx
    jnz .Lcalls
    stop
    ret

// A round reads the flags. Then the program steps itself through five instructions. It returns
// the number of traps, plus 0x100 if a round saw the trap flag.
symbol vm_pmu_step
    xor r8d, r8d
    mov [rip + .Ltraps], r8
    start
.Lstep:
    pushfq
    pop rax
    or r8, rax
    dec rdx
    jnz .Lstep
    pushfq
    or qword ptr [rsp], 0x100
    popfq
    nop
    nop
    pushfq
    and qword ptr [rsp], -0x101
    popfq
    stop
    and r8d, 0x100
    mov rax, [rip + .Ltraps]
    add rax, r8
    ret

symbol vm_pmu_on_trap
    inc qword ptr [rip + .Ltraps]
    ret

.popsection

.irp name, prctl, start, stop, symbol, table, table_end, row
    .purgem \name
.endr
