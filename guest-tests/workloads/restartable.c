// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Two threads on one CPU add to one word without a lock, in a restartable sequence that dawdles between
// its load and its store. It prints the sum, 40000, and whether any sequence was restarted.

#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/rseq.h>

enum { ADDITIONS = 20000 };

static long sum;
static _Atomic long restarts;

static void *add(void *unused)
{
    struct rseq *area = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);
    long tries = 0;

    for (int addition = 0; addition < ADDITIONS; addition++)
        __asm__ volatile(".pushsection .data; .balign 32\n"
                         "5: .quad 0, 1f, 3f - 1f, 4f; .popsection\n"
                         "jmp 4f; .long %c[signature]\n"
                         "4: inc %[tries]; movq $5b, %[current]\n"
                         "1: mov %[sum], %%rax; mov $500, %%ecx\n"
                         "2: dec %%ecx; jnz 2b; inc %%rax; mov %%rax, %[sum]\n"
                         "3:"
                         : [sum] "+m"(sum), [tries] "+r"(tries), [current] "=m"(area->rseq_cs)
                         : [signature] "i"(RSEQ_SIG)
                         : "rax", "rcx", "cc");
    restarts += tries - ADDITIONS;
    return unused;
}

int main(void)
{
    pthread_t other;
    cpu_set_t one;

    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    if (__rseq_size == 0 || sched_setaffinity(0, sizeof one, &one) != 0)
        errx(1, "no restartable sequences on one CPU");
    pthread_create(&other, NULL, add, NULL);
    add(NULL);
    pthread_join(other, NULL);
    printf("%ld, %s\n", sum, restarts ? "restarted" : "never restarted");
    return 0;
}
