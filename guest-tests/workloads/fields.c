// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Loads from two fields of `record` and stores to a third, and touches no other memory meanwhile.
//
// Usage: fields ROUNDS [THREADS]. With two threads, each also stores to its own word of `shared`,
// which is one cache line.

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

// Loads are at offsets 8 and 72, and stores at offset 136.
uint64_t record[24] __attribute__((aligned(64)));
uint64_t shared[8] __attribute__((aligned(64)));

static uint64_t rounds;

static __attribute__((noinline)) void *touch(void *target)
{
    uint64_t left = rounds;

    __asm__ volatile("1: mov 8(%1), %%rax\n"
                     "add 72(%1), %%rax\n"
                     "mov %%rax, (%2)\n"
                     "dec %0\n"
                     "jz 2f\n"
                     "mov 72(%1), %%rax\n"
                     "jmp 3f\n"
                     "3: add 8(%1), %%rax\n"
                     "jmp 1b\n"
                     "2:"
                     : "+r"(left)
                     : "r"(record), "r"(target)
                     : "rax", "cc", "memory");
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t other;

    if (argc < 2)
        return 2;
    rounds = strtoull(argv[1], NULL, 10);
    if (argc < 3)
        return touch(&record[17]) != NULL;
    if (pthread_create(&other, NULL, touch, &shared[1]) != 0)
        return 1;
    touch(&shared[0]);
    return pthread_join(other, NULL);
}
