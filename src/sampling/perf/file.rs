// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads a `perf.data` file (perf's `Documentation/perf.data-file-format.txt`).

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::mem::offset_of;
use std::path::Path;

use perf_event_open_sys::bindings::{PERF_RECORD_SAMPLE, PERF_SAMPLE_IP, perf_event_attr};

use super::record::{HostSample, Layout};
use crate::sys::record::{Cursor, Record};

/// The largest file that is read. All of it stays in memory.
const MAX_BYTES: u64 = 256 << 20;
/// The most events in a file, where each processor's copy of an event counts as one.
const MAX_EVENTS: usize = 1 << 20;

const HEADER_SIZE: u64 = 104;
const PIPE_HEADER_SIZE: u64 = 16;
/// An offset and a size.
const SECTION_SIZE: usize = 16;
const FEATURE_ARCH: u32 = 6;
const FEATURE_DIRECTORY: u32 = 24;
const FEATURE_COMPRESSED: u32 = 27;
/// A record that is followed by as many bytes as its first word says.
const RECORD_AUXTRACE: u32 = 71;

/// Why a recording cannot be replayed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is another kind of file.
    #[error("it is not a perf.data file")]
    NotPerfData,
    /// It ends early.
    #[error("it is truncated: it ends within its {0}")]
    Truncated(&'static str),
    /// It contradicts itself.
    #[error("it is corrupt: {0}")]
    Corrupt(&'static str),
    /// It is a kind of `perf.data` that is not read.
    #[error("it {0}")]
    Unsupported(&'static str),
    /// It passes a limit.
    #[error("it is too large: the limits are {} MiB and {MAX_EVENTS} event IDs", MAX_BYTES >> 20)]
    TooLarge,
    /// There is nothing to replay.
    #[error("it holds no sample with an instruction address")]
    NoSamples,
}

use ReplayError::{Corrupt, NotPerfData, TooLarge, Truncated, Unsupported};

const DIRECTORY: ReplayError =
    Unsupported("is a directory, or part of one: name a file recorded without --threads");

/// The contents of the file at `path`.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>, ReplayError> {
    // Opening a FIFO would wait for its writer.
    let metadata = fs::metadata(path)?;
    if metadata.is_dir() {
        return Err(DIRECTORY);
    } else if !metadata.is_file() {
        return Err(Unsupported("is not a regular file"));
    } else if metadata.len() > MAX_BYTES {
        return Err(TooLarge);
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Where a sample is, and how to parse it. Places compare in the file's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    offset: u32,
    event: u32,
}

/// A file whose header and events have been checked.
#[derive(Debug)]
pub(crate) struct PerfData {
    bytes: Vec<u8>,
    records: std::ops::Range<usize>,
    /// Never empty.
    layouts: Vec<Layout>,
    /// The place in `layouts` for each event ID.
    events: HashMap<u64, u32>,
}

/// Reads an offset and a size from `from`, and returns that part of `file`.
fn section<'a>(file: &'a [u8], from: &mut Cursor) -> Option<(usize, &'a [u8])> {
    let (offset, size) = (from.u64()?, from.u64()?);
    let mut rest = Cursor(file);
    Some((rest.bytes(offset)?.len(), rest.bytes(size)?))
}

fn layout(attr: &[u8]) -> Layout {
    // Older attributes are shorter.
    let word = |offset| attr.get(offset..).and_then(|rest| Cursor(rest).u64());
    let word = |offset| word(offset).unwrap_or(0);
    Layout {
        sample_type: word(offset_of!(perf_event_attr, sample_type)),
        read_format: word(offset_of!(perf_event_attr, read_format)),
        branch_sample_type: word(offset_of!(perf_event_attr, branch_sample_type)),
        regs_user: word(offset_of!(perf_event_attr, sample_regs_user)),
        regs_intr: word(offset_of!(perf_event_attr, sample_regs_intr)),
    }
}

/// Checks the sections that `table` lists, one for each bit of `features`.
fn check_features(file: &[u8], mut table: Cursor, features: u64) -> Result<(), ReplayError> {
    for feature in (0..64).filter(|bit| features >> bit & 1 != 0) {
        let (_, contents) = section(file, &mut table).ok_or(Truncated("closing sections"))?;
        // A length, and then the name.
        let name = contents.get(4..).unwrap_or_default();
        if feature == FEATURE_ARCH && !matches!(name, [b'x', b'8', b'6', ..] | [b'i', _, b'8', ..])
        {
            return Err(Unsupported("was recorded on a processor that is not x86"));
        }
    }
    Ok(())
}

impl PerfData {
    /// Takes any bytes.
    pub(crate) fn parse(bytes: Vec<u8>) -> Result<Self, ReplayError> {
        const SHORT: ReplayError = Truncated("header");
        if bytes.len() as u64 > MAX_BYTES {
            return Err(TooLarge);
        }
        let mut header = Cursor(&bytes);
        match header.bytes(8) {
            Some(b"PERFILE2") => {}
            Some(b"2ELIFREP") => return Err(Unsupported("was recorded on a big-endian machine")),
            Some([0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..]) => {
                return Err(Unsupported("is a compressed archive: unpack it first"));
            }
            None if bytes.is_empty() => return Err(Unsupported("is empty")),
            None if b"PERFILE2".starts_with(&bytes) => return Err(SHORT),
            _ => return Err(NotPerfData),
        }
        match header.u64().ok_or(SHORT)? {
            PIPE_HEADER_SIZE => {
                return Err(Unsupported(
                    "is in pipe mode: record with -o FILE, rather than to standard output",
                ));
            }
            HEADER_SIZE.. => {}
            _ => return Err(Corrupt("its header is too small")),
        }
        let mut header = Cursor(header.bytes(HEADER_SIZE - 16).ok_or(SHORT)?);
        let entry_size = header.u64().ok_or(SHORT)? as usize;
        let (attrs, data) = (section(&bytes, &mut header), section(&bytes, &mut header));
        let _event_types = section(&bytes, &mut header);
        let features = header.u64().ok_or(SHORT)?;
        if features >> FEATURE_DIRECTORY & 1 != 0 {
            return Err(DIRECTORY);
        } else if features >> FEATURE_COMPRESSED & 1 != 0 {
            return Err(Unsupported("is compressed: record without -z"));
        }
        let (_, attrs) = attrs.ok_or(Truncated("list of events"))?;
        let (start, data) = data.ok_or(Truncated("records"))?;
        if data.is_empty() {
            return Err(Unsupported("was left unfinished by perf record"));
        }
        let records = start..start + data.len();
        check_features(&bytes, Cursor(&bytes[records.end..]), features)?;
        let (layouts, events) = Self::parse_events(&bytes, attrs, entry_size)?;
        Ok(Self {
            bytes,
            records,
            layouts,
            events,
        })
    }

    fn parse_events(
        file: &[u8],
        attrs: &[u8],
        entry_size: usize,
    ) -> Result<(Vec<Layout>, HashMap<u64, u32>), ReplayError> {
        if entry_size <= SECTION_SIZE || attrs.is_empty() || !attrs.len().is_multiple_of(entry_size)
        {
            return Err(Corrupt("its list of events has the wrong size"));
        }
        let (mut layouts, mut events, mut total) = (Vec::new(), HashMap::new(), 0);
        for (event, entry) in (0..).zip(attrs.chunks(entry_size)) {
            let (attr, ids) = entry.split_at(entry_size - SECTION_SIZE);
            let (_, ids) = section(file, &mut Cursor(ids)).ok_or(Truncated("event IDs"))?;
            let ids = ids.as_chunks().0;
            total += ids.len().max(1);
            if total > MAX_EVENTS {
                return Err(TooLarge);
            }
            events.extend(ids.iter().map(|id| (u64::from_le_bytes(*id), event)));
            layouts.push(layout(attr));
        }
        if layouts.iter().all(|layout| *layout == layouts[0]) {
            layouts.truncate(1);
        }
        Ok((layouts, events))
    }

    fn event_of(&self, sample: &Record) -> Option<u32> {
        if self.layouts.len() == 1 {
            return Some(0);
        }
        let mut body = Cursor(sample.body);
        body.bytes(8 * self.layouts[0].id_position()?)?;
        self.events.get(&body.u64()?).copied()
    }

    /// Hands `visit` each sample that has an instruction address, in the file's order.
    pub(crate) fn scan(&self, mut visit: impl FnMut(Place, HostSample)) -> Result<(), ReplayError> {
        const BAD_SIZE: ReplayError = Corrupt("a record has an impossible size");
        let mut rest = Cursor(&self.bytes[self.records.clone()]);
        while !rest.0.is_empty() {
            let offset = (self.records.end - rest.0.len()) as u32;
            let record = Record::parse(rest.0).ok_or(BAD_SIZE)?;
            rest.bytes(record.header.size.into());
            if record.header.kind == RECORD_AUXTRACE {
                let trace = Cursor(record.body).u64();
                trace.and_then(|len| rest.bytes(len)).ok_or(BAD_SIZE)?;
            } else if record.header.kind == PERF_RECORD_SAMPLE {
                let event = self.event_of(&record);
                let event = event.ok_or(Corrupt("a sample belongs to none of its events"))?;
                let layout = self.layouts[event as usize];
                let sample = layout.parse(record);
                let sample = sample.ok_or(Corrupt("a sample is shorter than its fields"))?;
                if layout.has(PERF_SAMPLE_IP) {
                    visit(Place { offset, event }, sample);
                }
            }
        }
        Ok(())
    }

    /// The sample that [`scan`](Self::scan) found at `place`.
    pub(crate) fn sample(&self, place: Place) -> Option<HostSample<'_>> {
        let record = Record::parse(self.bytes.get(place.offset as usize..)?)?;
        self.layouts.get(place.event as usize)?.parse(record)
    }
}
