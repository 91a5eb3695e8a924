// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//
// Preloaded into the VMM, this breaks its Sapphire Rapids PMU in the way that $SABOTAGE names. It
// stands between the device and KVM, so the library has no switch for any of this.

#define _GNU_SOURCE
#include <linux/kvm.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FIXED_CTR0 = 0x309, DS_AREA = 0x600, LBR_INFO = 0x1200, LBR_FROM = 0x1500, LBR_TO = 0x1600 };
enum { LBR_DEPTH = 32, DS_PEBS_INDEX = 0x28 };

// Of the guest, and not of the probe's small VM.
static struct kvm_run *run;
static char *ram;
static uint64_t ds_area;
static unsigned interrupts;

static int is(const char *name) {
    const char *chosen = getenv("SABOTAGE");
    return chosen && !strcmp(chosen, name);
}

// The guest's word at a virtual address.
static uint64_t *word(uint64_t address) {
    const uint64_t frame = 0xffffffffff000, large = 0x80;
    uint64_t entry = run->s.regs.sregs.cr3;
    int shift = 48;
    do {
        shift -= 9;
        entry = ((uint64_t *)(ram + (entry & frame)))[address >> shift & 511];
    } while (shift > 12 && !(entry & large));
    uint64_t offset = (1ull << shift) - 1;
    return (uint64_t *)(ram + (entry & frame & ~offset) + (address & offset));
}

// Changes what the device is told of the guest's MSR access.
static void after_exit(void) {
    uint32_t first = run->msr.index & -LBR_DEPTH;
    if (run->exit_reason == KVM_EXIT_X86_RDMSR) {
        int is_record = first == LBR_INFO || first == LBR_FROM || first == LBR_TO;
        // Before any interrupt, Linux would notice at boot and leave the records unused.
        if (is("reversed-branches") && is_record && interrupts)
            run->msr.index ^= LBR_DEPTH - 1;
    } else if (run->exit_reason == KVM_EXIT_X86_WRMSR) {
        if (run->msr.index == DS_AREA)
            ds_area = run->msr.data;
        if (is("off-by-one") && run->msr.index == FIXED_CTR0)
            run->msr.data++;
    }
}

// Returns whether to deliver the interrupt.
static int before_interrupt(void) {
    if (is("short-record") && ds_area) {
        uint64_t *index = word(ds_area + DS_PEBS_INDEX);
        *index -= 8;
        *word(*index) = 0;
    }
    return !(++interrupts == 3 && is("lost-interrupt"));
}

int ioctl(int fd, unsigned long request, ...) {
    va_list list;
    va_start(list, request);
    void *argument = va_arg(list, void *);
    va_end(list);

    if (request == KVM_NMI && !before_interrupt())
        return 0;
    int result = syscall(SYS_ioctl, fd, request, argument);
    if (result < 0)
        return result;
    if (request == KVM_CREATE_VCPU) {
        run = mmap(NULL, sizeof *run, PROT_READ | PROT_WRITE, MAP_SHARED, result, 0);
    } else if (request == KVM_SET_USER_MEMORY_REGION) {
        const struct kvm_userspace_memory_region *region = argument;
        if (region->guest_phys_addr == 0 && region->memory_size > 64 << 20)
            ram = (char *)region->userspace_addr;
    } else if (request == KVM_RUN) {
        after_exit();
    }
    return result;
}
