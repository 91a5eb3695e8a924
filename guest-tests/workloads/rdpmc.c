// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Reads its own cycle counter with RDPMC, and prints each observation as "NAME VALUE".

#include <err.h>
#include <linux/perf_event.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <x86intrin.h>

enum { PAGE_BYTES = 4096, NO_SUCH_COUNTER = 64, READINGS = 20 };

static sigjmp_buf recover;

static void on_segv(int signal)
{
    siglongjmp(recover, signal);
}

static int faults(int counter)
{
    if (sigsetjmp(recover, 1))
        return 1;
    __rdpmc(counter);
    return 0;
}

static void work(void)
{
    for (volatile int i = 0; i < 1000000; i++) {
    }
}

static long long read_by_syscall(int fd)
{
    long long count;

    if (read(fd, &count, sizeof(count)) != sizeof(count))
        err(1, "read");
    return count;
}

// The protocol in perf_event_open(2).
static long long read_by_rdpmc(volatile struct perf_event_mmap_page *page, int *counter)
{
    uint32_t sequence;
    long long count;

    do {
        sequence = page->lock;
        if (!page->cap_user_rdpmc || !page->index)
            errx(1, "the kernel offers no RDPMC");
        int unused_bits = 64 - page->pmc_width;
        *counter = page->index - 1;
        count = page->offset + ((int64_t)(__rdpmc(*counter) << unused_bits) >> unused_bits);
    } while (page->lock != sequence);
    return count;
}

int main(void)
{
    struct perf_event_attr attr = {
        .size = sizeof(attr),
        .type = PERF_TYPE_HARDWARE,
        .config = PERF_COUNT_HW_CPU_CYCLES,
        .disabled = 1,
    };
    int counter = 0;

    signal(SIGSEGV, on_segv);
    // Linux sets CR4.PCE only while the process maps an event.
    printf("faults_before_mapping %d\n", faults(0));

    int fd = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
    if (fd < 0)
        err(1, "perf_event_open");
    void *page = mmap(NULL, PAGE_BYTES, PROT_READ, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED)
        err(1, "mmap");
    printf("faults_before_enable %d\n", faults(0));

    ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
    for (int i = 0; i < READINGS; i++) {
        work();
        printf("reading %lld\n", read_by_syscall(fd));
        work();
        printf("reading %lld\n", read_by_rdpmc(page, &counter));
    }
    printf("faults_on_missing_counter %d\n", faults(NO_SUCH_COUNTER));

    ioctl(fd, PERF_EVENT_IOC_DISABLE, 0);
    printf("faults_after_disable %d\n", faults(counter));
    printf("stopped %llu\n", __rdpmc(counter));
    work();
    printf("stopped %llu\n", __rdpmc(counter));

    munmap(page, PAGE_BYTES);
    printf("faults_after_unmapping %d\n", faults(counter));
    return 0;
}
