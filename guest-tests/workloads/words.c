// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Makes up words, sorts them and prints a digest: ordinary compiled code with calls, a jump table
// and a callback, whose output depends on nothing but the number of rounds in its argument.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORDS = 2000, LONGEST = 12 };

static char words[WORDS][LONGEST + 1];
static uint32_t state = 1;

static __attribute__((noinline)) uint32_t below(uint32_t limit)
{
    state = state * 1664525 + 1013904223;
    return (state >> 8) % limit;
}

static __attribute__((noinline)) void invent(char *word)
{
    uint32_t len = 1 + below(LONGEST);

    for (uint32_t i = 0; i < len; i++)
        word[i] = (char)('a' + below(i % 2 ? 6 : 26));
    word[len] = '\0';
}

static __attribute__((noinline)) uint64_t mix(uint64_t digest, const char *word)
{
    for (; *word; word++) {
        switch (*word) {
        case 'a': digest += 3; break;
        case 'b': digest ^= digest >> 7; break;
        case 'c': digest *= 31; break;
        case 'd': digest -= below(9); break;
        case 'e': digest = ~digest; break;
        default: digest = digest * 33 + (unsigned char)*word;
        }
    }
    return digest;
}

static int compare(const void *left, const void *right)
{
    return strcmp(left, right);
}

int main(int argc, char **argv)
{
    uint64_t digest = 0;

    for (int rounds = argc > 1 ? atoi(argv[1]) : 1; rounds > 0; rounds--) {
        for (int i = 0; i < WORDS; i++)
            invent(words[i]);
        qsort(words, WORDS, sizeof words[0], compare);
        for (int i = 0; i < WORDS; i++)
            digest = mix(digest, words[i]);
    }
    printf("%016llx\n", (unsigned long long)digest);
    return 0;
}
