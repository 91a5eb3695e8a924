// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The signals that this process passes on to the command.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{mem, ptr};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int};

/// Those that a terminal or a supervisor sends to a whole process group.
const ENDING: [c_int; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// All of them, but for any that this process was told to ignore, as by `nohup`.
pub fn passed_on() -> impl Iterator<Item = c_int> {
    ENDING
        .into_iter()
        .chain([SIGUSR1, SIGUSR2])
        .filter(|&signal| {
            // SAFETY: The struct holds only numbers, and the call only fills it in.
            unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut action);
                action.sa_sigaction != libc::SIG_IGN
            }
        })
}

/// Keeps them from ending a child that runs the machine, while the command deals with them.
pub fn shield(child: &mut Command) -> &mut Command {
    // SAFETY: The calls touch only the set, and are safe after a fork.
    unsafe {
        child.pre_exec(|| {
            let mut set = mem::zeroed();
            libc::sigemptyset(&mut set);
            for signal in ENDING {
                libc::sigaddset(&mut set, signal);
            }
            libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut());
            Ok(())
        })
    }
}
