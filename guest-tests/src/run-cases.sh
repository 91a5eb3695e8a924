#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
#
# Runs a suite's cases in the guest, each in a folder of its own name.
# Usage: run-cases.sh SCRIPT_DIR WORKLOAD_DIR SECONDS_PER_CASE CASE...

scripts=$1
PATH=$2:$PATH
seconds=$3
shift 3

dmesg -c >boot.log
for name; do
    read -r uptime _ </proc/uptime
    echo "$uptime $name"
    mkdir "$name"
    (
        cd "$name" || exit
        # The case leads a process group, so that what it leaves running can be killed.
        # shellcheck disable=SC2016 # The inner shell expands these.
        timeout -s KILL "$seconds" setsid sh -ec 'echo $$ >pid; . "$0"' "$scripts/$name" \
            </dev/null >stdout 2>stderr
        echo $? >status
        kill -KILL "-$(cat pid)" 2>/dev/null
        dmesg -c >kernel.log
    )
done
read -r uptime _ </proc/uptime
echo "$uptime done"
