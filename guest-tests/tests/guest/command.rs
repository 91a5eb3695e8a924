// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu run` as a program: its streams, files, exit status and ways of ending.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use vm_pmu_guest_tests::{Output, Run, read, scratch};

/// Arguments and file names that a shell or a terminal would mangle.
const AWKWARD: [&str; 5] = [
    "two words",
    "$HOME `id` 'a' \"b\" \\",
    "-rf",
    "new\nline",
    "naïve *",
];

const TRANSFER: &str = r#"
    data=$1 outside=$2
    shift 2
    cat "$data"
    tail -c 100000 "$data" >&2
    mkdir -p deep/er names empty
    cp "$data" deep/er/copy
    chmod 755 deep/er/copy
    for name; do printf %s "$name" >"names/$name"; done
    ln -s "$outside" absolute
    ln -s ../.. deep/relative
    mkdir -p "$outside"
    touch absolute/through-link ../above
    exit 42
"#;

/// Three megabytes that hold every byte value, in no short cycle.
fn data() -> Vec<u8> {
    (0..3_000_001u64)
        .map(|i| (i.wrapping_mul(i).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .collect()
}

/// The run of [`TRANSFER`], and its folder.
static TRANSFERRED: LazyLock<(Output, PathBuf)> = LazyLock::new(|| {
    let mut run = Run::new("transfer");
    let dir = run.dir().to_owned();
    let (file, outside) = (dir.join("some data"), dir.join("outside"));
    fs::write(&file, data()).unwrap();
    fs::create_dir(&outside).unwrap();
    // With our own progress silenced, standard error is the command's alone.
    run.command().env("VM_PMU_LOG", "off");
    run.args(["run", "--out", "out", "--copy", "some data"])
        .args(["--", "sh", "-ec", TRANSFER, "sh"])
        .args([file, outside])
        .args(AWKWARD);
    (run.output(), dir)
});

fn names_in(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn exit_status_is_the_commands() {
    let (output, _) = &*TRANSFERRED;
    assert_eq!(output.status, 42, "{output}");
}

#[test]
fn streams_arrive_apart_and_byte_for_byte() {
    let ((output, _), data) = (&*TRANSFERRED, data());
    assert!(output.stdout == data, "stdout differs");
    assert!(
        output.stderr == data[data.len() - 100_000..],
        "stderr differs"
    );
}

#[test]
fn files_and_arguments_arrive_whole() {
    let out = TRANSFERRED.1.join("out");
    let copy = out.join("deep/er/copy");
    assert!(read(&copy) == data(), "the file differs");
    assert_ne!(copy.metadata().unwrap().permissions().mode() & 0o100, 0);
    assert!(out.join("empty").is_dir());
    for name in AWKWARD {
        assert_eq!(read(out.join("names").join(name)), name.as_bytes());
    }
}

#[test]
fn nothing_leads_out_of_the_out_folder() {
    let dir = &TRANSFERRED.1;
    assert_eq!(
        names_in(dir),
        ["out", "outside", "some data", "stderr", "stdout"]
    );
    assert_eq!(names_in(&dir.join("outside")), [""; 0]);
    for link in ["out/absolute", "out/deep/relative"] {
        assert!(!dir.join(link).is_symlink(), "{link} was created");
    }
}

#[test]
#[ignore = "long"]
fn links_already_in_the_out_folder_are_not_followed_and_cost_no_file() {
    let outside = scratch("links-outside");
    fs::write(outside.join("file"), "untouched").unwrap();
    let mut run = Run::new("links");
    let out = run.dir().join("out");
    fs::create_dir(&out).unwrap();
    symlink(outside.join("file"), out.join("file")).unwrap();
    symlink(&outside, out.join("folder")).unwrap();

    let script = "mkdir folder; echo new | tee file folder/file folder/other";
    let output = run
        .args(["run", "--out", "out", "--", "sh", "-c", script])
        .output();

    assert_eq!(output.stdout_text(), "new\n", "{output}");
    assert_eq!(names_in(&outside), ["file"]);
    assert_eq!(read(outside.join("file")), b"untouched");
    // Every file arrives, and the run says where.
    for name in ["file", "folder.new-1/file", "folder.new-1/other"] {
        assert_eq!(read(out.join(name)), b"new\n");
    }
    assert_eq!(output.status, 125, "{output}");
    assert!(output.stderr_text().contains("folder.new-1"), "{output}");
}

#[test]
#[ignore = "long"]
fn guest_panic_shows_the_console_and_fails() {
    let output = Run::new("panic")
        .args(["run", "--", "sh", "-c", "echo c >/proc/sysrq-trigger"])
        .output();
    assert_eq!(output.status, 125, "{output}");
    let console = output.stderr_text();
    assert!(
        console.contains("Kernel panic - not syncing: sysrq"),
        "{output}"
    );
}

/// The processes in a session that have not ended.
fn live_processes(session: u32) -> Vec<String> {
    let listing = Command::new("ps")
        .args(["-o", "stat=,pid=,comm=", "--sid", &session.to_string()])
        .output()
        .unwrap();
    String::from_utf8_lossy(&listing.stdout)
        .lines()
        .filter(|line| !line.starts_with('Z'))
        .map(str::to_owned)
        .collect()
}

const IDLE: &str = "echo up; while :; do sleep 1; done";

/// Runs an endless guest in a session of its own, and calls `interrupt` once it is up. Asserts
/// that no process of the session outlives the command.
fn run_endless(
    run: &mut Run,
    options: &str,
    script: &str,
    interrupt: impl FnOnce(&Child),
) -> Output {
    run.args(options.split(' '))
        .args(["--", "sh", "-c", script]);
    let command = run.command().stdout(Stdio::piped());
    // SAFETY: Both calls are async-signal-safe.
    unsafe {
        command.pre_exec(|| {
            libc::setsid();
            // A shell's background jobs, which tests may be, ignore it.
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };

    let mut session = 0;
    let output = run.output_with(|child| {
        session = child.id();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert_eq!(line, "up\n", "the guest did not start");
        assert!(!live_processes(session).is_empty());
        interrupt(child);
    });

    // A process that has been killed needs a moment to go, and only its parent could wait for it.
    let deadline = Instant::now() + Duration::from_secs(10);
    while let left @ [_, ..] = &live_processes(session)[..] {
        assert!(Instant::now() < deadline, "left behind: {left:?}");
        std::thread::sleep(Duration::from_millis(50));
    }
    output
}

fn signal(target: i32, signal: i32) {
    // SAFETY: `kill` touches no memory. The target is our child, which nobody has waited for yet.
    assert_eq!(unsafe { libc::kill(target, signal) }, 0);
}

#[test]
fn ctrl_c_leaves_no_process() {
    // A terminal signals the whole process group.
    let output = run_endless(
        &mut Run::new("ctrl-c"),
        "run --timeout 300",
        IDLE,
        |child| signal(-(child.id() as i32), libc::SIGINT),
    );
    assert_eq!(output.status, 128 + libc::SIGINT, "{output}");
}

#[test]
#[ignore = "one more boot"]
fn being_killed_leaves_no_process() {
    let output = run_endless(
        &mut Run::new("killed"),
        "run --timeout 300",
        IDLE,
        |child| signal(child.id() as i32, libc::SIGKILL),
    );
    assert_eq!(output.status, 128 + libc::SIGKILL, "{output}");
}

/// Leaves one file, and a process that needs a moment to write another when it is told to end.
const WRITER: &str = "
    echo whole >early
    sh -c 'trap \"sleep 1; echo whole >late; exit\" TERM; echo up; while :; do sleep 1; done' &";

/// Runs [`WRITER`] and then `script` until the timeout. Nobody reads more than its first line.
#[track_caller]
fn assert_files_outlive_timeout(name: &str, command: &str, script: &str) {
    let mut run = Run::new(name);
    let options = format!("{command} --timeout 40 --out out");
    let output = run_endless(&mut run, &options, &format!("{WRITER}\n{script}"), |_| ());
    assert_eq!(output.status, 124, "{output}");
    let log = output.stderr_text();
    assert!(log.contains("timed out") && !log.contains("lack"), "{log}");
    for name in ["early", "late"] {
        assert_eq!(read(run.dir().join("out").join(name)), b"whole\n");
    }
}

#[test]
fn timeout_leaves_every_file_and_no_process() {
    assert_files_outlive_timeout("timeout", "run", "wait");
}

/// Keeps the CPU busy, ignores SIGTERM and fills standard output.
const UNRULY: &str = "
    sleep 5
    trap '' TERM
    for _ in $(seq 30); do while :; do :; done & done
    yes";

#[test]
#[ignore = "long"]
fn files_outlive_the_timeout_of_an_unruly_command() {
    // With a thirtieth of the CPU, only BusyBox's static `sleep` starts in time.
    assert_files_outlive_timeout("timeout-unruly", "run --isolated", UNRULY);
}

#[test]
#[ignore = "long"]
fn files_outlive_the_timeout_of_the_emulated_host() {
    assert_files_outlive_timeout("timeout-emulate", "emulate", UNRULY);
}

#[test]
#[ignore = "long"]
fn files_outlive_the_timeout_of_a_guest_that_moves() {
    assert_files_outlive_timeout("timeout-respawn", "run --respawn-every 2000", "wait");
}

#[test]
#[ignore = "long"]
fn a_timeout_during_the_boot_is_reported_plainly() {
    let output = Run::new("timeout-boot")
        .args("run --timeout 0.001 --out out sleep 1000".split(' '))
        .output();
    assert_eq!(output.status, 124, "{output}");
    let log = output.stderr_text();
    assert!(log.ends_with("timed out after 0.001 s\n"), "{log}");
    assert!(!log.contains("\n\n"), "{log}");
}

#[test]
#[ignore = "long"]
fn a_guest_that_does_not_answer_is_stopped() {
    let script = "stty -F /dev/ttyS0 -cread; echo up; sleep 1000";
    let options = "run --timeout 40 --out out";
    let output = run_endless(&mut Run::new("timeout-deaf"), options, script, |_| ());
    assert_eq!(output.status, 124, "{output}");
    assert!(output.stderr_text().contains("may lack files"), "{output}");
}
