// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Looks for the trap flag wherever a tracer could leak it, while it makes system calls, takes
// signals and forks. Its output is the same on every run that nothing disturbs.
//
// It does little else, so that any 32 branches in a row include some of these.
//
// Usage: undisturbed ROUNDS

#define _GNU_SOURCE
#include <err.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>
#include <x86intrin.h>

enum { TRAP_FLAG = 0x100, SIGNAL_EVERY = 8, FORK_EVERY = 1000 };

static volatile long traps, signals, in_frame, in_pushf, in_r11;

static void on_signal(int signal, siginfo_t *info, void *context)
{
    greg_t *flags = &((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL];

    (void)info;
    traps += signal == SIGTRAP;
    signals += signal == SIGUSR1;
    in_frame += !!(*flags & TRAP_FLAG);
    *flags &= ~TRAP_FLAG;
}

// SYSCALL saves the flags in R11.
static long checked_syscall(long number, long first, long second)
{
    register long r11 __asm__("r11");

    __asm__ volatile("syscall" : "+a"(number), "=r"(r11) : "D"(first), "S"(second) : "rcx", "memory");
    in_r11 += !!(r11 & TRAP_FLAG);
    in_pushf += !!(__readeflags() & TRAP_FLAG);
    return number;
}

// Time in ring 3 without a branch, so that samples of that ring alone are not rare.
static void linger(void)
{
    static char buffer[2048];
    char *to = buffer;
    size_t count = sizeof buffer;

    __asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(1) : "memory");
}

static long disturbances(void)
{
    return traps + in_frame + in_pushf + in_r11;
}

static int child_is_disturbed(void)
{
    int status;
    long child = checked_syscall(SYS_fork, 0, 0);

    if (child == 0)
        _exit(disturbances() != 0);
    if (child < 0 || waitpid(child, &status, 0) < 0)
        err(1, "fork");
    return status != 0;
}

int main(int argc, char **argv)
{
    struct sigaction action = { .sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART };
    struct itimerval timer = { .it_interval.tv_usec = 10000, .it_value.tv_usec = 10000 };
    int rounds = argc > 1 ? atoi(argv[1]) : 1;
    uint64_t checksum = 1;
    int disturbed_children = 0;

    sigaction(SIGTRAP, &action, NULL);
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGALRM, &action, NULL);
    setitimer(ITIMER_REAL, &timer, NULL);

    for (int round = 0; round < rounds; round++) {
        long pid = checked_syscall(SYS_getpid, 0, 0);

        linger();
        if (round % SIGNAL_EVERY == 0)
            checked_syscall(SYS_kill, pid, SIGUSR1);
        if (round % FORK_EVERY == 0)
            disturbed_children += child_is_disturbed();
        checksum = checksum * 31 + signals;
    }
    printf("checksum %016llx, signals %ld\n", (unsigned long long)checksum, signals);
    printf("SIGTRAP %ld, disturbed children %d\n", traps, disturbed_children);
    printf("trap flag in signal frames %ld, PUSHF %ld, R11 %ld\n", in_frame, in_pushf, in_r11);
    return disturbances() || disturbed_children;
}
