// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Loads a copy of libm, calls a function, unloads it, and rewrites that function in the file. It prints
// what each version returned, and how often the function had the address of the one before:
// 1 2 3 4 5, 4. Then it rewrites the function while it is loaded, and prints 6.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/sendfile.h>
#include <unistd.h>

enum { VERSIONS = 5 };

static const char path[] = "./copy.so";
static void *library;

static void *load(const char *name)
{
    library = dlopen(name, RTLD_LAZY);
    if (!library)
        errx(1, "%s", dlerror());
    return dlsym(library, "fegetround");
}

static void rewrite(int file, off_t offset, unsigned char value)
{
    // mov $value, %eax; ret
    const unsigned char text[] = { 0xb8, value, 0, 0, 0, 0xc3 };

    if (pwrite(file, text, sizeof text, offset) != sizeof text)
        err(1, "pwrite");
}

int main(void)
{
    Dl_info original;
    int (*function)(void) = NULL, same = 0;

    dladdr(load("libm.so.6"), &original);
    off_t offset = (char *)original.dli_saddr - (char *)original.dli_fbase;
    int from = open(original.dli_fname, O_RDONLY), file = open(path, O_RDWR | O_CREAT | O_TRUNC, 0700);
    if (from < 0 || file < 0 || sendfile(file, from, NULL, 1 << 30) < 0)
        err(1, "%s", path);
    close(from);

    for (int version = 1; version <= VERSIONS; version++) {
        void *before = function;

        dlclose(library);
        rewrite(file, offset, version);
        function = load(path);
        same += function == before;
        printf("%d ", function());
    }
    rewrite(file, offset, VERSIONS + 1);
    printf("at one address %d times, then %d\n", same, function());
    return unlink(path);
}
