// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// A loop on one register, of two instructions for each round.
//
// Usage: countdown ROUNDS

#include <stdlib.h>

int main(int argc, char **argv)
{
    long rounds = argc == 2 ? atol(argv[1]) : 1;

    __asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds));
    return 0;
}
