// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Makes code and runs each byte of it once. It prints a line before each quarter of a MiB, and at the end.
//
// Usage: sprawl MIB

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { PIECE = 256 << 10 };

// movabs $0, %rax; jmp .+2; nopl 0(%rax)
static const unsigned char block[16] = { 0x48, 0xb8, [10] = 0xeb, 0, 0x0f, 0x1f, 0x40, 0 };

int main(int argc, char **argv)
{
    for (int piece = 0; piece < 4 * (argc > 1 ? atoi(argv[1]) : 1); piece++) {
        unsigned char *code =
            mmap(NULL, PIECE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

        if (code == MAP_FAILED)
            err(1, "mmap");
        for (size_t offset = 0; offset < PIECE; offset += sizeof block)
            memcpy(code + offset, block, sizeof block);
        // ret
        code[PIECE - 4] = 0xc3;
        puts("next");
        fflush(stdout);
        ((void (*)(void))code)();
    }
    puts("done");
    return 0;
}
