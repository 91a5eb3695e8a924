// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! With no option, a command has the caller's files, variables and streams, and changes only its
//! working folder.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use vm_pmu_guest_tests::{Output, Run, read, read_text, scratch, shell};

const AWKWARD: &[u8] = b"a b\n\xff'$x";
const MODIFIED: u64 = 1_000_000_000;

/// Takes a folder outside the working one, and a writable one.
const SCRIPT: &str = r#"
    outside=$1
    pwd >pwd
    printf %s "$AWKWARD" >"$AWKWARD"
    read -r line; echo "$line" >line
    echo out >/dev/stdout; echo error >/dev/stderr; echo again
    stat -c %Y old >time
    cat /proc/sys/kernel/perf_event_paranoid >paranoid
    echo kept >"$2/file"
    echo changed >copied
    echo changed >link/file; mv link/folder link/moved; echo new >link/new
    cat link/file link/new copied >seen
    .venv/bin/python3 work.py "$outside/socket" >python

    # This goes round the overlay, as the guest's kernel could.
    mkdir /tmp/tree; mount -t virtiofs -o ro tree /tmp/tree; mount -o remount,rw /tmp/tree
    for change in 'touch file' 'rm file' 'mkdir more' 'chmod 0 file' 'cp /dev/null file'; do
        (cd "/tmp/tree$outside"; $change) 2>>refusals || true
    done
    ls -A /tmp/tree/proc /tmp/tree/sys /tmp/tree/dev /sys/class/net >hidden
    exit 42
"#;

const WORK: &str = "
import socket, sys, only_here
print(only_here.ANSWER, socket.socket(socket.AF_UNIX).connect_ex(sys.argv[1]))
";

struct Session {
    output: Output,
    dir: PathBuf,
    outside: PathBuf,
    writable: PathBuf,
    /// What the command has left of its standard input.
    unread: String,
}

static SESSION: LazyLock<Session> = LazyLock::new(|| {
    let mut run = Run::new("local");
    let (dir, writable) = (run.dir().to_owned(), scratch("local-writable"));
    // A socket's path must be short.
    let outside = tempfile::tempdir().unwrap().keep();
    let _listener = UnixListener::bind(outside.join("socket")).unwrap();
    fs::create_dir(outside.join("folder")).unwrap();
    for file in [outside.join("file"), dir.join("copied")] {
        fs::write(file, "untouched\n").unwrap();
    }
    symlink(&outside, dir.join("link")).unwrap();
    let old = File::create(dir.join("old")).unwrap();
    old.set_modified(UNIX_EPOCH + Duration::from_secs(MODIFIED))
        .unwrap();

    let venv = "/usr/bin/python3 -m venv --without-pip .venv
        cd .venv/lib/*/site-packages; echo ANSWER = 42 >only_here.py";
    shell(&dir, venv, &[]);
    fs::write(dir.join("work.py"), WORK).unwrap();

    let (stdin, mut writer) = io::pipe().unwrap();
    writer.write_all(b"first\nsecond\n").unwrap();
    drop(writer);
    run.command()
        .stdin(stdin.try_clone().unwrap())
        .env("AWKWARD", OsStr::from_bytes(AWKWARD))
        .envs([("VM_PMU_LOG", "off"), ("LC_ALL", "C")]);
    run.args(["run", "--timeout", "400", "--copy", "copied", "--rw"])
        .args([&writable])
        .args(["--", "sh", "-ec", SCRIPT, "sh"])
        .args([&outside, &writable]);
    let output = run.output();
    assert_eq!(output.status, 42, "{output}");
    let kept = scratch("local-outside");
    shell(&kept, r#"mv "$1" after"#, &[&outside]);
    Session {
        output,
        dir,
        outside: kept.join("after"),
        writable,
        unread: io::read_to_string(stdin).unwrap(),
    }
});

fn result(name: &str) -> String {
    read_text(SESSION.dir.join(name))
}

#[test]
fn the_working_folder_and_the_variables_are_the_callers() {
    assert_eq!(result("pwd").trim_end(), SESSION.dir.to_str().unwrap());
    let file = SESSION.dir.join(OsStr::from_bytes(AWKWARD));
    assert_eq!(read(&file), AWKWARD);
    assert_eq!(
        file.metadata().unwrap().uid(),
        SESSION.dir.metadata().unwrap().uid()
    );
    assert_eq!(result("time"), format!("{MODIFIED}\n"));
    assert_eq!(read_text(SESSION.writable.join("file")), "kept\n");
    assert_eq!(result("paranoid"), "-1\n");
}

#[test]
fn the_streams_can_be_opened_by_name_and_unread_input_stays() {
    assert_eq!(SESSION.output.stdout_text(), "out\nagain\n");
    assert_eq!(SESSION.output.stderr_text(), "error\n");
    assert_eq!(
        (&*result("line"), &*SESSION.unread),
        ("first\n", "second\n")
    );
}

#[test]
fn python_imports_from_a_virtualenv_and_reaches_no_socket_of_the_hosts() {
    assert_eq!(result("python"), format!("42 {}\n", libc::ECONNREFUSED));
}

#[test]
fn other_writes_are_seen_in_the_guest_and_thrown_away() {
    assert_eq!(result("seen"), "changed\nnew\nchanged\n");
    assert_eq!(result("copied"), "untouched\n");
    assert_eq!(read_text(SESSION.outside.join("file")), "untouched\n");
    let names = fs::read_dir(&SESSION.outside)
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let mut names = Vec::from_iter(names);
    names.sort();
    assert_eq!(names, ["file", "folder", "socket"]);
}

#[test]
fn the_host_itself_refuses_writes_and_hides_its_kernel() {
    let refusals = result("refusals");
    assert_eq!(
        refusals.matches("Read-only file system").count(),
        5,
        "{refusals}"
    );
    let hidden = result("hidden");
    let entries = hidden
        .split_whitespace()
        .filter(|word| !word.ends_with(':'));
    assert_eq!(Vec::from_iter(entries), ["lo"]);
}

#[test]
#[ignore = "long"]
fn an_isolated_guest_has_no_file_or_variable_of_the_callers() {
    let mut run = Run::new("isolated");
    let script = r#"echo "[$SECRET]"; ls -A; ! ls "$1" && ! mount -t virtiofs tree /root"#;
    let dir = run.dir().to_owned();
    run.command().env("SECRET", "secret");
    run.args([
        "run",
        "--isolated",
        "--timeout",
        "300",
        "--",
        "sh",
        "-c",
        script,
        "sh",
    ]);
    assert_eq!(run.args([dir]).output().success().stdout_text(), "[]\n");
}

#[test]
#[ignore = "long"]
fn a_file_of_5_gb_arrives_whole() {
    const BLOCKS: u64 = 5000;
    let mut run = Run::new("five-gigabytes");
    let script = format!(
        "with open('big', 'wb') as big:
            for block in range({BLOCKS}): big.write(block.to_bytes(8, 'little') * 125_000)
        with open('big', 'rb') as big:
            big.seek(-8, 2)
            print(int.from_bytes(big.read(), 'little'))"
    );
    run.args([
        "run",
        "--timeout",
        "550",
        "/usr/bin/python3",
        "-c",
        &script.replace("\n        ", "\n"),
    ]);
    assert_eq!(
        run.output().success().stdout_text(),
        format!("{}\n", BLOCKS - 1)
    );
    let path = run.dir().join("big");
    let (big, mut bytes) = (File::open(&path).unwrap(), vec![0; 1_000_000]);
    fs::remove_file(path).unwrap();
    assert_eq!(big.metadata().unwrap().len(), BLOCKS * 1_000_000);
    for block in 0..BLOCKS {
        big.read_exact_at(&mut bytes, block * 1_000_000).unwrap();
        assert!(
            bytes == block.to_le_bytes().repeat(125_000),
            "block {block}"
        );
    }
}

/// Each number is in the file before it is on standard output.
#[test]
#[ignore = "long"]
fn a_guest_that_is_killed_in_mid_write_has_lost_nothing_that_it_wrote() {
    let script = "exec 3>numbers; i=0; while :; do i=$((i + 1)); echo $i >&3; echo $i; done";
    let mut run = Run::new("killed-in-mid-write");
    run.args([
        "run",
        "--timeout",
        "300",
        "--respawn-every",
        "1500",
        "sh",
        "-c",
        script,
    ]);
    run.command().stdout(Stdio::piped());
    let mut announced = 0;
    run.output_with(|child| {
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.nth(1999).unwrap().unwrap(), "2000");
        child.kill().unwrap();
        announced = 2000 + lines.count();
    });
    let numbers = read_text(run.dir().join("numbers"));
    assert!(numbers.lines().count() >= announced);
    assert!(
        numbers
            .lines()
            .zip(1..)
            .all(|(line, number)| line == number.to_string())
    );
}

#[test]
#[ignore = "long"]
fn a_signal_reaches_the_command_and_a_timeout_lets_it_finish_its_file() {
    let script = "trap 'echo user' USR1; trap 'echo whole >late; exit' TERM
        echo up; while :; do sleep 1; done";
    let mut run = Run::new("signalled");
    run.args(["run", "--timeout", "60", "sh", "-c", script]);
    run.command().stdout(Stdio::piped());
    let output = run.output_with(|child| {
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "up");
        // SAFETY: `kill` touches no memory, and nobody has waited for the child yet.
        unsafe { libc::kill(child.id() as i32, libc::SIGUSR1) };
        assert_eq!(lines.next().unwrap().unwrap(), "user");
    });
    assert_eq!(output.status, 124, "{output}");
    assert_eq!(read_text(run.dir().join("late")), "whole\n");
}

#[test]
#[ignore = "long"]
fn a_reader_that_has_had_enough_ends_the_run_quietly() {
    let mut run = Run::new("reader-gone");
    run.args(["run", "--timeout", "300", "yes"]);
    run.command()
        .stdout(Stdio::piped())
        .env("VM_PMU_LOG", "off");
    let output = run.output_with(|child| {
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "y");
    });
    assert_eq!(
        (output.status, &*output.stderr_text()),
        (128 + libc::SIGPIPE, "")
    );
}

#[test]
#[ignore = "long"]
fn a_kernel_that_cannot_mount_the_files_is_told_what_it_needs() {
    let mut image = Run::new("bare-kernel");
    image.args(["image", "--out", "."]).output().success();
    let mut run = Run::new("bare-kernel-run");
    run.args(["run", "--timeout", "300", "--kernel"])
        .args([image.dir().join("vmlinux")]);
    let output = run.args(["true"]).output();
    assert_eq!(output.status, 125, "{output}");
    let log = output.stderr_text();
    assert!(
        log.contains("CONFIG_VIRTIO_MMIO") && log.contains("--isolated"),
        "{log}"
    );
}
