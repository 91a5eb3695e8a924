// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Counts the hits of its own hardware breakpoints, three on neighbouring words and one on a
// function, and prints the counts: 10, 20, 30 and 40.

#include <err.h>
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static volatile long words[4];

static __attribute__((noinline)) void called(void)
{
    words[0]++;
}

static int watch(int type, volatile void *address)
{
    struct perf_event_attr attr = {
        .type = PERF_TYPE_BREAKPOINT,
        .size = sizeof attr,
        .exclude_kernel = 1,
        .bp_type = type,
        .bp_addr = (long)address,
        .bp_len = sizeof(long),
    };
    int event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);

    if (event < 0)
        err(1, "perf_event_open");
    return event;
}

int main(void)
{
    int events[] = {
        watch(HW_BREAKPOINT_W, &words[1]),
        watch(HW_BREAKPOINT_W, &words[2]),
        watch(HW_BREAKPOINT_RW, &words[3]),
        watch(HW_BREAKPOINT_X, called),
    };

    for (int round = 0; round < 10; round++) {
        words[2] = words[3];
        words[3] = words[1];
        words[1] = words[2];
        words[2] = words[3];
        for (int call = 0; call < 4; call++)
            called();
    }
    for (int number = 0; number < 4; number++) {
        long hits;

        if (read(events[number], &hits, sizeof hits) != sizeof hits)
            err(1, "read");
        printf("%ld\n", hits);
    }
    return 0;
}
