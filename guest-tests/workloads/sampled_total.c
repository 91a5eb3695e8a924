// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Samples a program's instructions precisely, every 13th, and prints the event's total.
//
// perf stat opens no sampling event, and a perf record that reads the count gets no large PEBS.

#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    struct perf_event_attr attr = {
        .size = sizeof attr,
        .config = PERF_COUNT_HW_INSTRUCTIONS,
        .sample_period = 13,
        .sample_type = PERF_SAMPLE_IP,
        .precise_ip = 2,
        .exclude_kernel = 1,
        .disabled = 1,
        .inherit = 1,
        .enable_on_exec = 1,
    };
    uint64_t total;
    int event = (int)syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);

    if (argc < 2 || event < 0)
        return 2;
    if (fork() == 0)
        _exit(execvp(argv[1], argv + 1));
    if (wait(NULL) < 0 || read(event, &total, sizeof total) != sizeof total)
        return 1;
    printf("%llu\n", (unsigned long long)total);
    return 0;
}
