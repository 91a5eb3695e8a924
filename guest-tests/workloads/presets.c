// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Counts a loop with each PAPI preset in its arguments. It prints the preset, and then for RDPMC and
// for read(2) the events in ROUNDS rounds and the calls of read(2) that were made.
//
// A round has 12 instructions, of which 4 load and 2 store. It has 3 unconditional branches and 3
// conditional ones, of which 1 is taken.

#define _GNU_SOURCE
#include <err.h>
#include <papi.h>
#include <stdio.h>
#include <sys/resource.h>

enum { ROUNDS = 10000 };

static void check(int status)
{
    if (status < 0)
        errx(1, "%s", PAPI_strerror(status));
}

static void loop(long rounds)
{
    static long word;

    // The call must not overwrite the red zone.
    asm volatile("sub $128, %%rsp; jmp 1f; 3: ret;"
                 "1: mov %1, %%rax; add %1, %%rax; add %1, %%rax; mov %%rax, %1; call 3b;"
                 "test %0, %0; jz 2f; js 2f; jmp 2f; 2: dec %0; jnz 1b; add $128, %%rsp"
                 : "+r"(rounds), "+m"(word) : : "rax", "cc");
}

static long switches(void)
{
    struct rusage usage;

    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

// The events of the loop, and of PAPI's own code around it. That code reads a counter again if the
// task was switched out, so such a try does not count.
static __attribute__((noinline)) long long measure(int set, long rounds)
{
    long long before, after;
    long earlier;

    do {
        earlier = switches();
        check(PAPI_read(set, &before));
        loop(rounds);
        check(PAPI_read(set, &after));
    } while (switches() != earlier);
    return after - before;
}

// This process's calls of read(2) so far. Asking takes one.
static long reads(void)
{
    FILE *file = fopen("/proc/self/io", "r");
    long calls;

    if (!file || fscanf(file, "rchar: %*d wchar: %*d syscr: %ld", &calls) != 1)
        err(1, "/proc/self/io");
    fclose(file);
    return calls;
}

// PAPI uses RDPMC unless children inherit the events.
static void count(const char *preset, int inherit)
{
    int set = PAPI_NULL;
    long long total;

    check(PAPI_create_eventset(&set));
    check(PAPI_assign_eventset_component(set, 0));
    PAPI_option_t option = { .inherit = { set, inherit } };
    check(PAPI_set_opt(PAPI_INHERIT, &option));
    check(PAPI_add_named_event(set, preset));
    long earlier = reads() + 1;
    check(PAPI_start(set));
    // The first reading also binds PAPI's symbols.
    measure(set, 1);
    long long events = measure(set, 2 * ROUNDS) - measure(set, ROUNDS);
    check(PAPI_stop(set, &total));
    printf(" %lld %ld", events, reads() - earlier);
    check(PAPI_cleanup_eventset(set));
    check(PAPI_destroy_eventset(&set));
}

int main(int argc, char **argv)
{
    check(PAPI_library_init(PAPI_VER_CURRENT));
    for (int i = 1; i < argc; i++) {
        printf("%s", argv[i]);
        count(argv[i], PAPI_INHERIT_NONE);
        count(argv[i], PAPI_INHERIT_ALL);
        printf("\n");
    }
    return 0;
}
