// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Takes the branch at `biased` 3 times in 4, in no regular order, and that at `again` every round.

#include "known.h"

function _start
    mov $150000000, %ebx
    mov $1, %edx
1:  imul $1664525, %edx
    add $1013904223, %edx
    test $0xc0000000, %edx
biased:
    jnz 2f
    inc %esi
2:  dec %ebx
again:
    jnz 1b
    exit
end _start
