// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Runs a command without its output, and prints one line of JSON: the label, the time that it took,
// and this vCPU's PMU totals before and after. It needs root, one vCPU, and `vm-pmu run`.
//
// With $SAMPLES, it repeats the command until the PMU has taken that many.
//
// Usage: measure LABEL COMMAND...

#include <err.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { STATS_PORT = 0x610, STATS_SIZE = 1024 };

extern char **environ;

// KVM splits a string read at a page's end, or at a page that is not yet mapped.
static char totals[2][STATS_SIZE] __attribute__((aligned(4096)));

static double seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void read_totals(char *json)
{
    *(volatile char *)json = 0;
    // The right is dropped again, as a task that has it makes context switches slower.
    if (ioperm(STATS_PORT, 1, 1) != 0)
        err(1, "ioperm");
    insb(STATS_PORT, json, STATS_SIZE);
    ioperm(STATS_PORT, 1, 0);
}

static long samples(const char *json)
{
    static const char key[] = "\"samples\":";
    const char *found = strstr(json, key);

    if (!found)
        errx(1, "the totals have no samples");
    return atol(found + strlen(key));
}

int main(int argc, char **argv)
{
    posix_spawn_file_actions_t quiet;
    const char *wanted = getenv("SAMPLES");
    pid_t child;
    int status;

    if (argc < 3)
        errx(2, "usage: measure LABEL COMMAND...");
    posix_spawn_file_actions_init(&quiet);
    posix_spawn_file_actions_addopen(&quiet, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);

    read_totals(totals[0]);
    double start = seconds();
    double time;
    do {
        if (posix_spawnp(&child, argv[2], &quiet, NULL, argv + 2, environ) != 0 ||
            waitpid(child, &status, 0) != child || status != 0)
            errx(1, "%s failed", argv[2]);
        time = seconds() - start;
        read_totals(totals[1]);
    } while (wanted && samples(totals[1]) - samples(totals[0]) < atol(wanted));

    printf("{\"label\":\"%s\",\"seconds\":%.6f,\"before\":%.*s,\"after\":%.*s}\n", argv[1], time,
           STATS_SIZE, totals[0], STATS_SIZE, totals[1]);
    return 0;
}
