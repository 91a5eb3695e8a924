// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A machine's console: kept for when the machine fails, or shown as it arrives.

use std::collections::VecDeque;
use std::io::{self, Write};

use crate::output::Output;

const KEPT_BYTES: usize = 16 << 10;
const SHOWN_LINES: usize = 80;

/// Takes the bytes of a serial console.
#[derive(Debug)]
pub struct Console {
    live: bool,
    unshown: VecDeque<u8>,
}

impl Console {
    /// A `live` console prints each line to standard error. Any other keeps only its last lines.
    pub fn new(live: bool) -> Self {
        let unshown = VecDeque::new();
        Self { live, unshown }
    }

    /// Prints the last lines that have not been shown.
    pub fn show_tail(&mut self) {
        // There is nowhere to report that standard error is closed.
        let _ = Output::Stderr.write_all(self.take_tail().as_bytes());
    }

    fn take_tail(&mut self) -> String {
        let bytes = Vec::from(std::mem::take(&mut self.unshown));
        let text = String::from_utf8_lossy(&bytes);
        let skipped = text.lines().count().saturating_sub(SHOWN_LINES);
        let lines = text.lines().skip(skipped);
        lines.flat_map(|line| [line, "\n"]).collect()
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            if self.unshown.len() == KEPT_BYTES {
                self.unshown.pop_front();
            }
            self.unshown.push_back(byte);
            if self.live && byte == b'\n' {
                self.show_tail();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_are_kept() {
        let mut console = Console::new(false);
        for line in 0..10_000 {
            write!(console, "line {line}\r\n").unwrap();
        }
        console.write_all(b"cut \xff").unwrap();
        assert_eq!(console.unshown.len(), KEPT_BYTES);
        let tail = console.take_tail();
        assert_eq!(tail.lines().count(), SHOWN_LINES);
        assert!(tail.ends_with("line 9999\ncut \u{fffd}\n"));
        assert_eq!(console.take_tail(), "");
    }
}
