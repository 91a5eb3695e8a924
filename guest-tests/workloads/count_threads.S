// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Starts a second thread. Both spin, and the process ends when both have.

#include "known.h"

// CLONE_VM, CLONE_FS, CLONE_FILES, CLONE_SIGHAND and CLONE_THREAD.
#define THREAD_FLAGS 0x10f00

known instructions=4012, syscalls=3, branches=2000, conditional=2000, taken=1998

function _start
    mov $THREAD_FLAGS, %edi
    mov $stack + 4096, %esi
    system_call __NR_clone
    spin 1000
    exit
end _start

.lcomm stack, 4096
