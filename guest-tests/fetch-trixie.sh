#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
#
# Fetches Debian 13's rr and PAPI and its source of Lua into the working folder, from the mirror that apt
# uses. The programs in bin/ then run on any release, root/ has the packages and lua/ the source.

set -eu -o pipefail
key=$(realpath "$(dirname "$0")/../cli/src/assets/debian-13-archive-key.gpg")

# shellcheck disable=SC2016 # apt expands this.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
mkdir -p bin debs/partial empty lists/partial lua root
for kind in deb deb-src; do
    echo "$kind [signed-by=$key] ${mirror:?run apt-get update first} trixie main"
done >sources.list

apt=(apt-get -qq -o Debug::NoLocking=true -o APT::Sandbox::User=root -o Acquire::Languages=none
    -o "Dir::Etc::SourceList=$PWD/sources.list" -o "Dir::Etc::SourceParts=$PWD/empty"
    -o "Dir::State::Lists=$PWD/lists" -o Dir::State::status=/dev/null
    -o "Dir::Cache=$PWD" -o "Dir::Cache::Archives=$PWD/debs")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends libpapi-dev papi-tools rr
"${apt[@]}" source --download-only lua5.4

for deb in debs/*.deb; do
    dpkg-deb -x "$deb" root
done
tar -xf lua5.4_*.orig.tar.gz -C lua --strip-components=1

libraries=$PWD/root/usr/lib/x86_64-linux-gnu
loader="exec '$libraries/ld-linux-x86-64.so.2' --library-path '$libraries'"
printf '#!/bin/sh\n%s "$@"\n' "$loader '$PWD/root/usr/bin/papi_avail'" >bin/papi_avail
printf '#!/bin/sh\n%s "$@"\n' "$loader '$PWD/root/usr/bin/rr' --resource-path '$PWD/root/usr/'" >bin/rr
chmod +x bin/*
