// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// A program to profile: it spends 75% of its time in three_quarters() and 25% in one_quarter().
//
// Usage: hot [ROUNDS [STEPS]]

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEFAULT_ROUNDS = 25, DEFAULT_STEPS = 1000000 };

// Both functions get a copy of this loop, so a step costs the same in each.
static inline __attribute__((always_inline)) uint64_t walk(uint64_t state, long steps)
{
    // Volatile keeps the branch a branch, and gives the function a stack frame for `perf -g`.
    volatile uint64_t rare = 0;

    while (steps-- > 0) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        if (state >> 62 == 0) // One time in four, in no regular order.
            rare++;
    }
    return state + rare;
}

static __attribute__((noinline, aligned(256))) uint64_t three_quarters(uint64_t state, long steps)
{
    return walk(state, 3 * steps);
}

static __attribute__((noinline, aligned(256))) uint64_t one_quarter(uint64_t state, long steps)
{
    return walk(state, steps);
}

int main(int argc, char **argv)
{
    int rounds = argc > 1 ? atoi(argv[1]) : DEFAULT_ROUNDS;
    long steps = argc > 2 ? atol(argv[2]) : DEFAULT_STEPS;
    uint64_t state = 1;

    while (rounds-- > 0)
        state = one_quarter(three_quarters(state, steps), steps);
    printf("%016llx\n", (unsigned long long)state);
    return 0;
}
