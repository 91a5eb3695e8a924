#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
#
# Usage: guest-tests/perf-test.sh [OPTIONS OF vm-pmu run]
#
# Runs the PMU cases of `perf test`, unmodified, in a guest: see docs/tools.md. $CASES replaces the
# list, with one case on a line, and $VM_PMU_DEBIAN picks the version.

set -eu -o pipefail

vm_pmu=${VM_PMU_BIN:-vm-pmu}
# This fetches perf if it is lacking. Its scripts are in the cache then, and else installed.
scripts=$("$vm_pmu" perf --exec-path)
cache=${VM_PMU_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/vm-pmu}
fetched=$cache/linux-perf+${VM_PMU_DEBIAN:-default}/usr/lib/perf-core
if [[ -d $fetched ]]; then
    scripts=$(realpath "$fetched")
fi
export PERF_EXEC_PATH=${PERF_EXEC_PATH:-$scripts}

default_cases='Sample parsing
User space counter
Use a dummy software event to keep tracking
Perf time to TSC
Event groups
AMD IBS via core pmu
perf stat tests
perf stat metrics (shadow stat) test
Test data symbol
Check branch stack sampling
perf record tests
perf record LBR tests'
if [[ $("$vm_pmu" perf -- --version) != 'perf version 6.'* ]]; then
    default_cases+='
x86 topdown
Perf event open fallback test
record weak terms
perf c2c tests'
fi
mapfile -t cases <<<"${CASES:-$default_cases}"

# shellcheck disable=SC2016 # The guest expands these.
exec "$vm_pmu" run "$@" -- bash -c '
    set -o pipefail
    cd "$(mktemp -d)"
    mountpoint -q /sys/fs/cgroup || mount -t cgroup2 cgroup2 /sys/fs/cgroup
    status=0
    for name; do
        perf test -v "$name" 2>&1 | tee last || status=1
        if grep -q FAILED last; then status=1; fi
        if ! grep -qF "$name" last; then echo "perf has no test named $name" >&2; status=1; fi
    done
    exit $status' bash "${cases[@]}"
