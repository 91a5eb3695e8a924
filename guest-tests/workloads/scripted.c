// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//
// Gives orders to the scripted host.
//
// scripted order N         0: behave. 1: a VM with the mediated vPMU starts. 2: no descriptor is left.
// scripted work MIX UNITS  Does units of 255,000,000 slots, and sleeps after each. Out of 255, mix 0
//                          has 102 retiring, 17 bad speculation, 51 front end and 85 back end, and
//                          on the second level 34, 11, 40 and 68. Mix 1 has 17, 136, 85 and 17.

#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <unistd.h>

enum { ORDER_PORT = 0xe8, WORK_PORT };

int main(int argc, char **argv)
{
    if (argc < 3 || ioperm(ORDER_PORT, 2, 1) != 0)
        return 2;
    if (strcmp(argv[1], "order") == 0)
        outb(atoi(argv[2]), ORDER_PORT);
    for (int units = argc > 3 ? atoi(argv[3]) : 0; units > 0; units--) {
        outb(atoi(argv[2]), WORK_PORT);
        usleep(1000);
    }
    return 0;
}
