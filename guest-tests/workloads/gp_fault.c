// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Raises real general-protection faults, prints what its handler saw, and dies of a last one.

#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <ucontext.h>

enum { GP_VECTOR = 13, BAD_SELECTOR = 0x1230, ROUNDS = 500 };

static volatile int faults, wrong_vector, with_selector;

// Each faulting instruction below is two bytes long, like RDPMC.
static void on_segv(int signal, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

    (void)signal;
    (void)info;
    faults++;
    wrong_vector += registers[REG_TRAPNO] != GP_VECTOR;
    with_selector += registers[REG_ERR] == BAD_SELECTOR;
    registers[REG_RIP] += 2;
}

int main(void)
{
    struct sigaction action = { .sa_sigaction = on_segv, .sa_flags = SA_SIGINFO };

    sigaction(SIGSEGV, &action, NULL);
    for (int round = 0; round < ROUNDS; round++) {
        __asm__ volatile("rdmsr" : : "c"(0x10) : "rax", "rdx");
        __asm__ volatile("mov (%%rdi), %%eax" : : "D"(1ul << 63) : "rax");
        __asm__ volatile("mov %%eax, %%es" : : "a"(BAD_SELECTOR));
    }
    printf("faults %d, wrong vector %d, with selector %d\n", faults, wrong_vector, with_selector);
    fflush(stdout);

    signal(SIGSEGV, SIG_DFL);
    __asm__ volatile("hlt");
    return 0;
}
