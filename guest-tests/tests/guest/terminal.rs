// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Interactive programs, on a pseudoterminal whose other end the test holds.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::{mem, ptr};

use vm_pmu_guest_tests::{Output, Run, workload};

use crate::programs::project;

/// The user's side of the terminal.
struct User {
    terminal: File,
    unread: Vec<u8>,
}

impl User {
    /// Reads up to and including `text`. The run's timeout ends the wait.
    #[track_caller]
    fn sees(&mut self, text: &str) -> &mut Self {
        while !self.unread.ends_with(text.as_bytes()) {
            let mut byte = [0];
            let read = self.terminal.read_exact(&mut byte);
            assert!(
                read.is_ok(),
                "no {text:?} in {:?}",
                String::from_utf8_lossy(&self.unread)
            );
            self.unread.extend(byte);
        }
        self.unread.clear();
        self
    }

    fn types(&mut self, keys: &str) -> &mut Self {
        self.terminal.write_all(keys.as_bytes()).unwrap();
        self
    }

    fn resizes(&mut self, rows: u16, columns: u16) -> &mut Self {
        // SAFETY: The request reads four such numbers.
        let result = unsafe {
            libc::ioctl(
                self.terminal.as_raw_fd(),
                libc::TIOCSWINSZ,
                &[rows, columns, 0, 0],
            )
        };
        assert_eq!(result, 0);
        self
    }

    fn modes(&self) -> [u32; 3] {
        // SAFETY: The struct holds only numbers, and the call only fills it in.
        unsafe {
            let mut settings: libc::termios = mem::zeroed();
            assert_eq!(libc::tcgetattr(self.terminal.as_raw_fd(), &mut settings), 0);
            [settings.c_iflag, settings.c_oflag, settings.c_lflag]
        }
    }
}

/// Runs the command in a terminal of 30 by 120, and asserts that it leaves that as it was.
fn converse(mut run: Run, talk: impl FnOnce(&mut User)) -> Output {
    let mut ends = [0; 2];
    // SAFETY: The call fills in two new descriptors, which nothing else owns.
    let [terminal, theirs] = unsafe {
        let [ours, theirs] = &mut ends;
        assert_eq!(
            libc::openpty(ours, theirs, ptr::null_mut(), ptr::null(), ptr::null()),
            0
        );
        // Another test's child must not keep them open.
        ends.map(|end| File::from_raw_fd(end).try_clone().unwrap())
    };
    let unread = Vec::new();
    let mut user = User { terminal, unread };
    let modes = user.resizes(30, 120).modes();
    let stream = || theirs.try_clone().unwrap();
    let command = run.command().env("TERM", "xterm");
    command.stdin(stream()).stdout(stream()).stderr(stream());
    // SAFETY: Both are plain system calls.
    unsafe {
        command.pre_exec(|| {
            libc::setsid();
            libc::ioctl(0, libc::TIOCSCTTY, 0);
            Ok(())
        })
    };
    drop(theirs);
    let output = run.output_with(|_| {
        talk(&mut user);
        // The read fails once the command has closed the terminal.
        let _ = user.terminal.read_to_end(&mut user.unread);
    });
    assert_eq!(user.modes(), modes);
    output
}

#[test]
#[ignore = "one more boot"]
fn a_command_gets_the_terminals_size_its_keys_and_ctrl_c() {
    let script = r#"stty size; read -r line; echo "got $line"
        trap 'stty size' WINCH; echo ready; while :; do sleep 1; done"#;
    let output = converse(project("terminal", &[], &["sh", "-c", script]), |user| {
        user.sees("30 120\r\n")
            .types("typox\x7f\r")
            .sees("got typo\r\n");
        user.sees("ready")
            .resizes(40, 100)
            .sees("40 100")
            .types("\x03");
    });
    assert_eq!(output.status, 128 + libc::SIGINT);
}

#[test]
#[ignore = "long"]
fn perf_report_and_perf_top_draw_and_take_keys() {
    let script = r#"perf record -q "$0" 50; perf report; echo between
        "$0" 1000000 & perf top; echo after"#;
    let hot = workload("hot");
    let run = project(
        "perf-tui",
        &[],
        &["sh", "-ec", script, hot.to_str().unwrap()],
    );
    let output = converse(run, |user| {
        for end in ["between", "after"] {
            user.sees("Overhead")
                .sees("three_quarters")
                .types("q")
                .sees(end);
        }
    });
    output.success();
}

#[test]
#[ignore = "long"]
fn gdb_stops_at_a_breakpoint_and_at_ctrl_c() {
    let hot = workload("hot");
    let command = [
        "gdb",
        "-q",
        "-nx",
        "-ex",
        "set style enabled off",
        "--args",
        hot.to_str().unwrap(),
        "1000000",
    ];
    let output = converse(project("gdb", &[], &command), |user| {
        user.sees("(gdb) ")
            .types("tbreak one_quarter\r")
            .sees("(gdb) ")
            .types("run\r");
        user.sees("Temporary breakpoint 1, ")
            .sees("(gdb) ")
            .types("continue\r")
            .sees("Continuing.");
        user.types("\x03")
            .sees("SIGINT")
            .sees("(gdb) ")
            .types("kill\r")
            .sees("(y or n)")
            .types("y\r");
        user.sees("(gdb) ").types("quit 7\r");
    });
    assert_eq!(output.status, 7);
}
