#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
#
# Installs what the tests need from Debian, and runs them. See docs/testing.md.
#
# Usage: ./test.sh [--setup | [--long] [FILTER...]]

set -eu -o pipefail
cd "$(dirname "$0")"

# `vm-pmu` fetches the guest's kernel, perf, BusyBox and QEMU by itself.
packages=(binutils busybox-static clang-19 gcc gdb gpg gpg-agent gpgv jq libc6-dev libpapi-dev llvm-19 make
    papi-tools procps python3 python3-venv rr shellcheck valgrind xz-utils)
[[ ${1:-} != --long ]] || packages+=(bolt-19 debootstrap libclang-rt-19-dev nodejs)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    # An unreachable third-party source is no reason to stop: the install decides.
    "${as_root[@]}" apt-get update -q || true
    "${as_root[@]}" apt-get install -qy --no-install-recommends "${packages[@]}"
fi
[[ ${1:-} != --setup ]] || exit 0

# Most guest tests wait for a boot that they share, so it takes many threads to keep two guests
# running. The harness never runs more than two.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-32}
if [[ ${1:-} == --long ]]; then
    shift
    # The guest tests run `real_pmu` where there is a PMU.
    set -- --ignored --skip ::real_pmu:: "$@"
fi
exec cargo test --locked --workspace --no-fail-fast -- "$@"
