// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Runs its arguments at a real-time priority, so that no ordinary task switches them out.

#include <sched.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    struct sched_param priority = {.sched_priority = 1};

    if (argc > 1 && sched_setscheduler(0, SCHED_FIFO, &priority) == 0)
        execvp(argv[1], argv + 1);
    perror("unswitched");
    return 1;
}
