// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Debugs a child with ptrace, and prints how often it stopped.
//
// `debugger step` single-steps 25 rounds of a loop with two instructions, so it prints 50.
// `debugger watch N MS` watches N of four words, each of which the child writes five times after it
// has been busy for MS milliseconds, so it prints 5 N.

#include <err.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { WORDS = 4, WRITES = 5 };

static volatile long words[WORDS];
extern const char loop_start[], loop_end[];

static __attribute__((noinline)) void debuggee(long busy_ms)
{
    if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) < 0)
        err(1, "ptrace");
    __asm__ volatile("mov $25, %%ecx; int3\n"
                     "loop_start: dec %%ecx; jnz loop_start\n"
                     "loop_end:"
                     :
                     :
                     : "rcx", "cc");
    for (clock_t start = clock(); (clock() - start) * 1000 < busy_ms * CLOCKS_PER_SEC;)
        ;
    for (int write = 0; write < WORDS * WRITES; write++)
        words[write % WORDS] = write;
}

// Returns whether the child stopped for SIGTRAP, and not for good.
static int trapped(pid_t child)
{
    int status;

    if (waitpid(child, &status, 0) < 0)
        err(1, "waitpid");
    if (status != 0 && !(WIFSTOPPED(status) && WSTOPSIG(status) == SIGTRAP))
        errx(1, "the child has status %#x", status);
    return status != 0;
}

static void set_debug_register(pid_t child, int number, long value)
{
    size_t offset = offsetof(struct user, u_debugreg) + number * sizeof(long);

    if (ptrace(PTRACE_POKEUSER, child, offset, value) < 0)
        err(1, "DR%d", number);
}

int main(int argc, char **argv)
{
    int stops = 0;
    pid_t child = fork();

    if (child == 0) {
        debuggee(argc > 3 ? atol(argv[3]) : 0);
        _exit(0);
    }
    if (child < 0 || !trapped(child))
        errx(1, "no child");
    if (argc > 3) {
        long dr7 = 0;

        for (int number = 0; number < atoi(argv[2]) && number < WORDS; number++) {
            set_debug_register(child, number, (long)&words[number]);
            // Writes to eight bytes.
            dr7 |= 1L << 2 * number | 0x9L << (16 + 4 * number);
        }
        set_debug_register(child, 7, dr7);
    } else {
        while (ptrace(PTRACE_PEEKUSER, child, offsetof(struct user, regs.rip), NULL) != (long)loop_end)
            stops += ptrace(PTRACE_SINGLESTEP, child, NULL, NULL) == 0 && trapped(child);
    }
    while (ptrace(PTRACE_CONT, child, NULL, NULL) == 0 && trapped(child))
        stops++;
    printf("%d\n", stops);
    return 0;
}
