// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Counts for itself through perf_event_open, as benchmark libraries do, and prints each observation
// as "NAME VALUE...".
//
// Usage: own_events counts PROGRAM | own_events signals cycles|branches PERIOD

#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

enum { PAGE_BYTES = 4096, ROUNDS = 100000, REFRESHES = 3, MOST_SIGNALS = 16 };

static struct perf_event_attr event(int config)
{
    return (struct perf_event_attr){
        .size = sizeof(struct perf_event_attr),
        .config = config,
        .disabled = 1,
        .exclude_kernel = 1,
    };
}

static int open_event(struct perf_event_attr attr, pid_t pid, int leader)
{
    int fd = syscall(SYS_perf_event_open, &attr, pid, -1, leader, 0);

    if (fd < 0)
        err(1, "perf_event_open");
    return fd;
}

static long count_of(int fd)
{
    long count;

    if (read(fd, &count, sizeof(count)) != sizeof(count))
        err(1, "read");
    return count;
}

// Starts `fd` with an ioctl, runs a loop and stops it. In between there are 2 * rounds + 4
// instructions, of which the loop's jumps and the SYSCALL are branches. RCX has the rounds left.
static void window(int fd, long start, long argument, long rounds)
{
    long number = SYS_ioctl;

    asm volatile("syscall; mov %[rounds], %%rcx; 1: dec %%rcx; jnz 1b;"
                 "mov %[ioctl], %%eax; mov %[stop], %%esi; syscall"
                 : "+a"(number), "+S"(start)
                 : "D"(fd), "d"(argument), [rounds] "r"(rounds), [ioctl] "i"(SYS_ioctl),
                   [stop] "i"(PERF_EVENT_IOC_DISABLE)
                 : "rcx", "r11", "memory");
}

static void print_group(const char *name, int leader)
{
    struct {
        long members, counts[2];
    } group;

    if (read(leader, &group, sizeof(group)) != sizeof(group))
        err(1, "read");
    printf("%s %ld %ld\n", name, group.counts[0], group.counts[1]);
}

static void group(void)
{
    struct perf_event_attr first = event(PERF_COUNT_HW_INSTRUCTIONS);
    struct perf_event_attr second = event(PERF_COUNT_HW_BRANCH_INSTRUCTIONS);

    first.read_format = PERF_FORMAT_GROUP;
    second.disabled = 0;
    int leader = open_event(first, 0, -1), member = open_event(second, 0, leader);
    window(leader, PERF_EVENT_IOC_ENABLE, 0, ROUNDS);
    print_group("group", leader);
    window(leader, PERF_EVENT_IOC_ENABLE, 0, 1);
    print_group("resumed", leader);
    ioctl(leader, PERF_EVENT_IOC_RESET, PERF_IOC_FLAG_GROUP);
    print_group("reset", leader);
    window(leader, PERF_EVENT_IOC_ENABLE, 0, 7);
    print_group("after_reset", leader);
    close(member);
    close(leader);
}

static void whole_program(const char *name, char *program, int inherit)
{
    struct perf_event_attr attr = event(PERF_COUNT_HW_INSTRUCTIONS);
    pid_t child = fork();

    if (child == 0) {
        raise(SIGSTOP);
        execlp(program, program, NULL);
        _exit(127);
    }
    waitpid(child, NULL, WUNTRACED);
    attr.enable_on_exec = 1;
    attr.inherit = inherit;
    int fd = open_event(attr, child, -1);
    kill(child, SIGCONT);
    waitpid(child, NULL, 0);
    printf("%s %ld\n", name, count_of(fd));
    close(fd);
}

// The events from one RDPMC to the next: itself, a move and `code`. The kernel changes the page's
// lock if it has rewritten the counter in between.
#define AROUND(page, code) ({                                                      \
    unsigned sequence, before, after;                                              \
    do {                                                                           \
        sequence = (page)->lock;                                                   \
        asm volatile("rdpmc; mov %%eax, %0;" code "; rdpmc"                        \
                     : "=&r"(before), "=&a"(after) : "c"((page)->index - 1) : "rdx", "cc"); \
    } while ((page)->lock != sequence);                                            \
    after - before; })

static void mapped_page(const char *name, int config)
{
    int fd = open_event(event(config), 0, -1);
    volatile struct perf_event_mmap_page *page = mmap(NULL, PAGE_BYTES, PROT_READ, MAP_SHARED, fd, 0);

    if (page == MAP_FAILED)
        err(1, "mmap");
    ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
    if (!page->cap_user_rdpmc || !page->index)
        errx(1, "the kernel offers no RDPMC");
    // Later rounds find the code translated.
    for (int round = 0; round < 3; round++) {
        unsigned none = AROUND(page, ""), three = AROUND(page, "nop; jmp 1f; 1: nop");
        unsigned loop = AROUND(page, "mov $1000, %%edx; 1: dec %%edx; jnz 1b");
        printf("%s %u %u %u\n", name, none, three, loop);
    }
    munmap((void *)page, PAGE_BYTES);
    close(fd);
}

static volatile long signals, codes[MOST_SIGNALS], rounds_left[MOST_SIGNALS];

static void on_overflow(int signal, siginfo_t *info, void *context)
{
    (void)signal;
    codes[signals % MOST_SIGNALS] = info->si_code;
    rounds_left[signals++ % MOST_SIGNALS] = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RCX];
}

// The event may overflow REFRESHES times, in a loop that is long enough for many more.
static void overflows(int config, long period)
{
    struct sigaction action = { .sa_sigaction = on_overflow, .sa_flags = SA_SIGINFO };
    struct perf_event_attr attr = event(config);
    long rounds = 20 * period;

    attr.sample_period = period;
    int fd = open_event(attr, 0, -1);
    sigaction(SIGRTMIN, &action, NULL);
    if (fcntl(fd, F_SETOWN, getpid()) || fcntl(fd, F_SETSIG, SIGRTMIN) || fcntl(fd, F_SETFL, O_ASYNC))
        err(1, "fcntl");
    window(fd, PERF_EVENT_IOC_REFRESH, REFRESHES, rounds);
    printf("signals");
    for (int i = 0; i < signals && i < MOST_SIGNALS; i++)
        printf(" %ld", codes[i]);
    printf("\nrounds_before_first %ld\ncount %ld\n", rounds - rounds_left[0], count_of(fd));
}

int main(int argc, char **argv)
{
    if (argc == 4 && !strcmp(argv[1], "signals")) {
        int cycles = !strcmp(argv[2], "cycles");
        overflows(cycles ? PERF_COUNT_HW_CPU_CYCLES : PERF_COUNT_HW_BRANCH_INSTRUCTIONS, atol(argv[3]));
    } else if (argc == 3 && !strcmp(argv[1], "counts")) {
        group();
        whole_program("inherited", argv[2], 1);
        whole_program("not_inherited", argv[2], 0);
        mapped_page("rdpmc_instructions", PERF_COUNT_HW_INSTRUCTIONS);
        mapped_page("rdpmc_branches", PERF_COUNT_HW_BRANCH_INSTRUCTIONS);
    } else {
        errx(2, "see the source for the arguments");
    }
    return 0;
}
