// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Sleeps N times, so that it is switched out and in N times.
//
// Usage: naps N

#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    for (int left = argc > 1 ? atoi(argv[1]) : 0; left > 0; left--)
        usleep(2000);
    return 0;
}
