// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Reads each of many absent pages twice, in `touch`. So the first return after the kernel's from a
// page fault leads to `again`.

#include "known.h"

#define PAGES 256
#define MADV_DONTNEED 4

function _start
    mov $400, %ebx
1:  mov $pages, %esi
2:  call touch
again:
    call touch
    add $4096, %esi
    cmp $pages + PAGES * 4096, %esi
    jne 2b

    mov $pages, %edi
    mov $(PAGES * 4096), %esi
    mov $(MADV_DONTNEED), %edx
    system_call __NR_madvise
    dec %ebx
    jnz 1b
    exit
end _start

function touch
    mov (%rsi), %eax
    ret
end touch

.bss
.balign 4096
pages:
    .skip PAGES * 4096
