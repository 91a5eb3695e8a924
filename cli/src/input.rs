// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Opens files that the user named, which may be anything: a FIFO, a device or far too large.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// The most that a machine's files may hold. They must fit below 4 GiB, beside the kernel and
/// devices.
pub const MAX_SIZE: u64 = 2 << 30;
/// How long a FIFO's writer has to show up.
const WRITER_WAIT: Duration = Duration::from_secs(2);

/// Demands a regular file of at most `limit` bytes, a whole number of GiB.
pub fn check(path: &Path, limit: u64) -> Result<()> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(
        metadata.len() <= limit,
        "it is larger than {}G",
        limit >> 30
    );
    Ok(())
}

/// Opens a file that passes [`check`]. Opening another could wait for a writer or act on a device.
pub fn open(path: &Path, limit: u64) -> Result<File> {
    check(path, limit)?;
    Ok(File::open(path)?)
}

/// Reads the output of another `vm-pmu`, from a file or a pipe. However short the guest's `timeout`,
/// that one gets a minute.
pub fn read_json(path: &Path, timeout: Option<Duration>) -> Result<String> {
    let patience = timeout.map(|time| time.max(Duration::from_secs(60)));
    let bytes = read_stream(path, 1 << 20, patience)?;
    Ok(String::from_utf8_lossy(&bytes)
        .trim_start_matches('\u{feff}')
        .into())
}

/// Reads at most `limit` bytes of a file or a pipe, and waits at most `patience` for a writer that
/// is there but slow.
fn read_stream(path: &Path, limit: u64, patience: Option<Duration>) -> Result<Vec<u8>> {
    let mut options = File::options();
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = options.read(true).custom_flags(flags).open(path)?;
    let is_ready = |wait: Option<Duration>| -> Result<bool> {
        let wait = wait.map(TryInto::try_into).transpose()?;
        let mut files = [PollFd::new(&file, PollFlags::IN)];
        Ok(retry_on_intr(|| poll(&mut files, wait.as_ref()))? > 0)
    };
    let (start, mut bytes) = (Instant::now(), Vec::new());
    let mut unwritten = file.metadata()?.file_type().is_fifo();
    let mut stream = (&file).take(limit);
    loop {
        match stream.read_to_end(&mut bytes) {
            // A FIFO that has had no writer yet looks as if it had ended.
            Ok(0) if unwritten => {
                let has_writer = is_ready(Some(WRITER_WAIT))?
                    || !matches!(stream.read_to_end(&mut bytes), Ok(0));
                ensure!(has_writer, "it is a FIFO that nothing writes to");
            }
            Ok(_) => return Ok(bytes),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            Err(_) => match patience.map(|all| all.saturating_sub(start.elapsed())) {
                left if left != Some(Duration::ZERO) && is_ready(left)? => {}
                _ => bail!("its writer did not finish in time"),
            },
        }
        unwritten = false;
    }
}

/// The first bytes of a file, as many as the kernel reads to choose how to run it.
pub fn head(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    // An unreadable file is reported when it is used.
    if let Ok(file) = open(path, u64::MAX) {
        let _ = file.take(256).read_to_end(&mut bytes);
    }
    bytes
}

pub fn is_elf(path: &Path) -> bool {
    head(path).starts_with(&elf::abi::ELFMAGIC)
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};
    use std::os::fd::AsRawFd;
    use std::thread;

    use super::*;

    #[test]
    fn a_pipe_is_read_to_its_end_unless_its_writer_stalls() {
        let (reader, mut writer) = io::pipe().unwrap();
        let path = format!("/dev/fd/{}", reader.as_raw_fd());
        let stalled = read_stream(path.as_ref(), 99, Some(Duration::from_millis(1)));
        assert!(stalled.unwrap_err().to_string().contains("in time"));

        thread::spawn(move || {
            for part in [b"slow ", b"words"] {
                thread::sleep(Duration::from_millis(20));
                writer.write_all(part).unwrap();
            }
        });
        assert_eq!(read_stream(path.as_ref(), 99, None).unwrap(), b"slow words");
    }
}
