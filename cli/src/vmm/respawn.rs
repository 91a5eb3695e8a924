// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hands a guest from each process to a new one, for `--respawn-every`.
//!
//! The first process only keeps the guest's memory and snapshot, in two files, and relays messages.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use super::config::Config;
use super::turn::Turn;
use crate::descriptor::path_for_children;
use crate::protocol::{Decoder, MAX_PAYLOAD, Sink};
use crate::{exit, signals};

/// Runs turns until the guest has ended.
pub fn take_turns(mut config: Config, sink: &mut dyn Sink) -> Result<()> {
    let memory = memfd_create("memory", MemfdFlags::CLOEXEC)?;
    let snapshot = memfd_create("snapshot", MemfdFlags::CLOEXEC)?;
    let (started, mut decoder) = (Instant::now(), Decoder::new(sink));
    let mut buffer = vec![0; MAX_PAYLOAD];
    loop {
        config.turn = Some(Turn {
            memory: path_for_children(&memory),
            snapshot: path_for_children(&snapshot),
            earlier: started.elapsed(),
            file_bytes: decoder.file_bytes(),
        });
        let mut child = signals::shield(&mut Command::new("/proc/self/exe"))
            .args(["boot", &serde_json::to_string(&config)?])
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the guest's next process")?;
        let mut messages = child.stdout.take().expect("it is piped");
        while let len @ 1.. = messages.read(&mut buffer)? {
            decoder.feed(&buffer[..len])?;
        }
        let status = child.wait()?;
        let code = status.code();
        let code = code.with_context(|| format!("the VMM ended with {status}"))?;
        if code != 0 || decoder.exited() {
            return exit::relayed(code as u8);
        }
    }
}
