// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// A branch to itself, and loads of SS, each of which hides the next instruction from breakpoints.

#include "known.h"

known instructions=1406, syscalls=1, branches=800, conditional=800, taken=798

function _start
    mov $500, %ecx
1:  loop 1b
    mov %ss, %eax
    mov $300, %ecx
2:  dec %ecx
    mov %eax, %ss
    jnz 2b
    exit
end _start
