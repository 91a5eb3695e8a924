// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Takes branches 1, 2, 3 and 6 instructions after the one before, for branch counters.
//
// The branch at after_N is the Nth instruction since the last taken branch. It is the only branch
// in that stretch, except that one untaken branch precedes after_3.

#include "known.h"

known instructions=12004, syscalls=1, branches=5000, conditional=2000, taken=3999

function _start
    mov $1000, %ebx
after_1:
    jmp 1f
    ud2
1:  nop
after_2:
    jmp 2f
    ud2
2:  test %ebx, %ebx
    jz 4f
after_3:
    jmp 3f
    ud2
3:  .rept 4
    nop
    .endr
    dec %ebx
after_6:
    jnz after_1
    exit
4:  ud2
end _start
