// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// The simplest program to count: a loop and an exit.

#include "known.h"

known instructions=10004, syscalls=1, branches=5000, conditional=5000, taken=4999

function _start
    spin 5000
    exit
end _start
