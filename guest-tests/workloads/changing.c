// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Changes code that it has run, in each way that Linux offers, and runs it again. It prints each
// way's name, and the values that the code returned: 1 2 3 4 5.

#define _GNU_SOURCE
#include <err.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, VERSIONS = 5, RX = PROT_READ | PROT_EXEC, RW = PROT_READ | PROT_WRITE };

// mov $value, %eax; ret
static unsigned char text[] = { 0xb8, 0, 0, 0, 0, 0xc3 };
static int file;
static char *code, *alias;
static sigjmp_buf resume;

static char *map(void *address, int protection, int flags)
{
    char *page = mmap(address, PAGE, protection, flags | (address ? MAP_FIXED : 0), file, 0);

    if (page == MAP_FAILED)
        err(1, "mmap");
    return page;
}

static void by_write(void)
{
    if (pwrite(file, text, sizeof text, 0) != sizeof text)
        err(1, "pwrite");
}

static void new_file(void)
{
    close(file);
    file = memfd_create("code", 0);
    by_write();
}

static void by_store(void) { memcpy(alias, text, sizeof text); }

// Newer kernels let only a tracer write to read-only memory.
static void as_debugger(void)
{
    pid_t traced = getpid();
    long word = 0;

    memcpy(&word, text, sizeof text);
    if (fork() == 0) {
        if (ptrace(PTRACE_ATTACH, traced, 0, 0) != 0 || waitpid(traced, NULL, 0) != traced ||
            ptrace(PTRACE_POKETEXT, traced, code, word) != 0)
            err(1, "ptrace");
        _exit(ptrace(PTRACE_DETACH, traced, 0, 0) != 0);
    }
    while (wait(NULL) != -1)
        ;
}

// The code runs before it has a writable mapping, and again just before the store.
static void by_late_alias(void)
{
    ((int (*)(void))code)();
    alias = map(NULL, RW, MAP_SHARED | MAP_POPULATE);
    ((int (*)(void))code)();
    by_store();
}

static void by_protection(void)
{
    mprotect(code, PAGE, RW);
    memcpy(code, text, sizeof text);
    mprotect(code, PAGE, RX);
}

static void by_mapping(void)
{
    new_file();
    map(code, RX, MAP_PRIVATE);
}

// The parent makes no system call, and runs no CPUID, between the child's store and its own call.
static void by_child(void)
{
    volatile char *done = mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (fork() == 0) {
        memcpy(map(NULL, RW, MAP_SHARED), text, sizeof text);
        *done = 1;
        _exit(0);
    }
    while (!*done)
        ((int (*)(void))code)();
}

static void try(const char *name, int protection, int flags, void (*change)(void))
{
    new_file();
    code = alias = map(NULL, protection, flags);
    if (change == by_store && protection == RX)
        alias = map(NULL, RW, flags);
    int values[VERSIONS];

    for (int version = 0; version < VERSIONS; version++) {
        text[1] = version + 1;
        change();
        values[version] = ((int (*)(void))code)();
    }
    printf("%s:", name);
    for (int version = 0; version < VERSIONS; version++)
        printf(" %d", values[version]);
    printf("\n");
}

static void on_fault(int signal) { siglongjmp(resume, signal); }

int main(void)
{
    file = dup(0);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    signal(SIGCHLD, SIG_IGN);
    signal(SIGSEGV, on_fault);
    try("writable", RX | RW, MAP_PRIVATE, by_store);
    try("alias", RX, MAP_SHARED, by_store);
    try("late alias", RX, MAP_SHARED, by_late_alias);
    try("mprotect", RX, MAP_PRIVATE, by_protection);
    try("write", RX, MAP_SHARED, by_write);
    try("debugger", RX, MAP_PRIVATE, as_debugger);
    try("child", RX, MAP_SHARED, by_child);
    try("mmap", RX, MAP_PRIVATE, by_mapping);

    code = map(NULL, RX, MAP_PRIVATE);
    if (sigsetjmp(resume, 1) == 0) {
        ((int (*)(void))code)();
        mprotect(code, PAGE, PROT_READ);
        ((int (*)(void))code)();
        errx(1, "a page that is not executable ran");
    }
    return 0;
}
