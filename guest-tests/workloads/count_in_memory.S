// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// A loop that counts in memory, so that its registers are the same in every round.

#include "known.h"

known instructions=12801, syscalls=1, branches=6399, conditional=3200, taken=3200, loads=3200, stores=3200

function _start
1:  decl rounds
    jz 2f
    xor %eax, %eax
    jmp 1b
2:  exit
end _start

.data
rounds: .long 3200
