// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Alternates between restoring the FPU's state, as a return from a signal does, and leaving the
// guest. Prints the number of rounds that it made.
//
// Usage: restore_fpu ROUNDS

#include <cpuid.h>
#include <stdio.h>
#include <stdlib.h>

enum { RESTORES = 1000, EXITS = 4 };

int main(int argc, char **argv)
{
    int rounds = argc > 1 ? atoi(argv[1]) : 1, round;
    unsigned a, b, c, d;
    char environment[28];

    __asm__ volatile("fnstenv %0" : "=m"(environment));
    for (round = 0; round < rounds; round++) {
        for (int restore = 0; restore < RESTORES; restore++)
            __asm__ volatile("fldenv %0" : : "m"(environment));
        for (int exit = 0; exit < EXITS; exit++)
            __cpuid(0, a, b, c, d);
    }
    printf("%d\n", round);
    return 0;
}
