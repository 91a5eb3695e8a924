// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

// Starts another kernel in place of this one.
//
// Usage: kexec BZIMAGE INITRAMFS COMMAND_LINE

#include <err.h>
#include <fcntl.h>
#include <string.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(2, "usage: kexec BZIMAGE INITRAMFS COMMAND_LINE");
    int kernel = open(argv[1], O_RDONLY), initramfs = open(argv[2], O_RDONLY);

    if (syscall(SYS_kexec_file_load, kernel, initramfs, strlen(argv[3]) + 1, argv[3], 0) == 0)
        reboot(RB_KEXEC);
    err(1, "kexec");
}
