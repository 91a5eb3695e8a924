// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Two threads race on one variable, and a timer's signal samples it. What the program prints depends
// on the very instruction at which each switch and each signal came, so no two runs agree.

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

enum { SIGNALS = 4, INTERVAL_MICROSECONDS = 50000 };

static volatile unsigned long shared, digest;
static volatile sig_atomic_t signals;

static void on_alarm(int signal)
{
    digest = digest * 31 + shared + signal;
    if (signals < SIGNALS)
        signals++;
}

static void *race(void *step)
{
    while (signals < SIGNALS)
        shared = shared * 3 + (unsigned long)step;
    return NULL;
}

int main(void)
{
    struct timeval interval = { .tv_usec = INTERVAL_MICROSECONDS };
    struct itimerval timer = { interval, interval }, off = { 0 };
    pthread_t thread;

    signal(SIGALRM, on_alarm);
    pthread_create(&thread, NULL, race, (void *)1);
    setitimer(ITIMER_REAL, &timer, NULL);
    race((void *)2);
    setitimer(ITIMER_REAL, &off, NULL);
    pthread_join(thread, NULL);
    printf("digest %016lx\n", digest ^ shared);
    return 0;
}
