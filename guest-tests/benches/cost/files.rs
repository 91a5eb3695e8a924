// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the host's files cost a guest: at its start, and beside QEMU's own virtio-fs.

use std::path::Path;
use std::time::Instant;
use std::{env, fs};

use vm_pmu_guest_tests::{Run, python_library, scratch, shell};

use crate::ROUNDS;
use crate::table::Table;

/// Takes a C file in a writable folder. It prints the time around the first run of each program.
const PROGRAMS: &str = r#"#!/bin/bash
    export LC_ALL=C PATH=/usr/bin:/bin TMPDIR=${1%/*}
    a=$EPOCHREALTIME; python3 -c 'import json' || exit
    b=$EPOCHREALTIME; gcc -O2 -o "$1.out" "$1" || exit
    echo "times $a $b $EPOCHREALTIME"
"#;

/// Runs in the emulated host. It takes the rounds, that script, its argument, virtiofsd and QEMU's root.
const BOTH: &str = r#"
    for _ in $(seq "$1"); do
        vm-pmu run --memory 700M --rw "${3%/*}" -- "$2" "$3"
        "$4" 2>/dev/null --socket-path=/tmp/socket -o source=/,sandbox=chroot,cache=always &
        until [ -S /tmp/socket ]; do usleep 10000; done
        "$5/usr/bin/qemu-system-x86_64" -L "$5/usr/share/qemu" -L "$5/usr/share/seabios" \
            -accel kvm -cpu host -m 700M -nodefaults -display none -no-reboot \
            -object memory-backend-memfd,id=ram,size=700M,share=on -numa node,memdev=ram \
            -chardev socket,id=files,path=/tmp/socket -device vhost-user-fs-pci,chardev=files,tag=tree \
            -serial stdio -kernel /boot/vmlinux -append "quiet console=ttyS0 panic=-1 mitigations=off \
            init_on_alloc=0 cryptomgr.notests root=tree rootfstype=virtiofs rw init=$2 -- $3" </dev/null
        wait; rm /tmp/socket
    done
"#;

/// The seconds of Python and of gcc, for each run of [`PROGRAMS`].
fn times(text: &str) -> Vec<[f64; 2]> {
    let lines = text.lines().filter_map(|line| line.split_once("times "));
    let parse = |(_, line): (_, &str)| {
        let at = Vec::from_iter(
            line.split_whitespace()
                .map(|word| word.parse::<f64>().unwrap()),
        );
        [at[1] - at[0], at[2] - at[1]]
    };
    lines.map(parse).collect()
}

pub fn report(table: &mut Table) {
    starts(table);
    let dir = scratch("files-script");
    let [script, source, virtiofsd] =
        ["programs", "hello.c", "usr/lib/qemu/virtiofsd"].map(|name| dir.join(name));
    fs::write(
        &source,
        "int puts(const char *); int main(void) { puts(\"hello\"); }",
    )
    .unwrap();
    fs::write(&script, PROGRAMS).unwrap();
    fs::set_permissions(&script, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let outside = (0..ROUNDS).flat_map(|_| {
        let mut run = Run::new("files-outside");
        run.args(["run", "--timeout", "300", "--rw"])
            .args([&dir, &script, &source]);
        times(&run.output().success().stdout_text())
    });
    let outside = Vec::from_iter(outside);

    // Debian 12 has virtiofsd in this package.
    let fetch = "apt-get download qemu-system-common; dpkg-deb -x ./*.deb .";
    shell(&dir, fetch, &[]);
    let cache = env::var_os("VM_PMU_CACHE")
        .map_or(env::home_dir().unwrap().join(".cache/vm-pmu"), Into::into);
    let qemu = cache
        .join("qemu-system-x86+default")
        .canonicalize()
        .unwrap();

    let mut run = Run::new("files-inside");
    run.command().env(
        "LD_LIBRARY_PATH",
        env::join_paths(["usr/lib", "lib"].map(|dir| qemu.join(dir).join("x86_64-linux-gnu")))
            .unwrap(),
    );
    run.args(["emulate", "--timeout", "580", "--copy", &python_library()]);
    let below =
        |folder: &Path, names: &str| Vec::from_iter(names.split(' ').map(|name| folder.join(name)));
    let copies = [
        below(
            Path::new("/usr"),
            "bin/bash bin/python3 bin/gcc bin/as bin/ld lib/gcc",
        ),
        below(
            Path::new("/usr/lib/x86_64-linux-gnu"),
            "crti.o crtn.o Scrt1.o libc.so libc_nonshared.a",
        ),
        below(
            &qemu.join("usr"),
            "bin/qemu-system-x86_64 share/qemu share/seabios",
        ),
        vec![script.clone(), source.clone(), virtiofsd.clone()],
    ];
    for path in copies.concat() {
        run.args(["--copy"]).args([path]);
    }
    run.args(["--", "sh", "-ec", BOTH, "sh", &ROUNDS.to_string()])
        .args([&script, &source, &virtiofsd, &qemu]);
    let output = run.output();
    let inside = times(&output.success().stdout_text());
    assert_eq!(inside.len(), 2 * ROUNDS, "{output}");

    let every_other = |first| Vec::from_iter(inside.iter().copied().skip(first).step_by(2));
    for (name, rounds) in [
        ("`vm-pmu run`, seconds", outside),
        ("The same, started within the emulated host", every_other(0)),
        (
            "QEMU with KVM and virtiofsd, within the emulated host",
            every_other(1),
        ),
    ] {
        let cells = [0, 1].map(|program| Vec::from_iter(rounds.iter().map(|round| round[program])));
        table.row_of(
            &["`python3 -c 'import json'`", "`gcc -O2 hello.c`"],
            name,
            &cells,
        );
    }
}

fn starts(table: &mut Table) {
    let large = scratch("files-large");
    for number in 0..100_000 {
        let folder = large.join((number / 1000).to_string());
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(number.to_string()), "").unwrap();
    }
    let seconds = |options: &[&str], in_large: bool| {
        let mut run = Run::new("files-start");
        if in_large {
            run.command().current_dir(&large);
        }
        run.args(["run", "--timeout", "300"])
            .args(options)
            .args(["true"]);
        let start = Instant::now();
        run.output().success();
        start.elapsed().as_secs_f64()
    };
    // The first run may fetch.
    seconds(&["--isolated"], false);
    let round = |_| {
        [
            seconds(&[], false),
            seconds(&["--isolated"], false),
            seconds(&[], true),
        ]
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    let column = |pick: fn(&[f64; 3]) -> f64| [Vec::from_iter(rounds.iter().map(pick))];
    table.row("A warm `run -- true`, seconds", &column(|round| round[0]));
    table.row(
        "That against `--isolated`",
        &column(|round| round[0] / round[1]),
    );
    table.row(
        "In a folder of 100,000 files, against an empty one",
        &column(|round| round[2] / round[0]),
    );
    fs::remove_dir_all(large).unwrap();
}
