#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
#
# Usage: guest-tests/perf-test.sh [OPTIONS OF vm-pmu run]
#
# Runs the PMU cases of `perf test`, unmodified, in a guest. Several skip unless perf has symbols:
# see docs/selftest.md. $CASES replaces the list, with one case on a line.

set -eu -o pipefail

default_cases='Sample parsing
User space counter reading
AMD IBS via core pmu
perf stat tests
Test data symbol
Check branch stack sampling
perf record LBR tests
perf record tests'
mapfile -t cases <<<"${CASES:-$default_cases}"

vm_pmu=${VM_PMU_BIN:-vm-pmu}
# This fetches perf if it is lacking. Its scripts are in the cache then, and else installed.
scripts=$("$vm_pmu" perf --exec-path)
cache=${VM_PMU_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/vm-pmu}
fetched=$cache/linux-perf+${VM_PMU_DEBIAN:-default}/usr/lib/perf-core
if [[ -d $fetched ]]; then
    scripts=$(realpath "$fetched")
fi
scripts=${PERF_EXEC_PATH:-$scripts}

copies=(--copy "$scripts/tests/shell" --copy /bin/bash --copy /bin/dash)
for tool in date find grep getconf mktemp xargs; do
    copies+=(--copy "$(type -P "$tool")")
done

# BusyBox's sh would prefer its own grep to GNU's.
# shellcheck disable=SC2016 # The guest expands these.
exec "$vm_pmu" run --isolated "${copies[@]}" "$@" -- /bin/bash -c '
    set -o pipefail
    ln -sf /bin/dash /bin/sh
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    export PERF_EXEC_PATH=$1
    shift
    status=0
    for name; do
        perf test -v "$name" 2>&1 | tee last || status=1
        if grep -q FAILED last; then status=1; fi
        if ! grep -qF "$name" last; then echo "perf has no test named $name" >&2; status=1; fi
    done
    exit $status' bash "$scripts" "${cases[@]}"
