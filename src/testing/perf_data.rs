// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Writes records and `perf.data` files for tests. The guest tests have perf read such a file.

/// The words of a `perf_event_attr`.
pub(crate) type Attr = [u64; 16];

/// `IDENTIFIER`, `IP`, `TID`, `TIME`, `ADDR`, `BRANCH_STACK`, `DATA_SRC` and `WEIGHT_STRUCT`.
pub(crate) const SAMPLE_TYPE: u64 = 1 << 16 | 0xf | 1 << 11 | 1 << 15 | 1 << 24;

fn bytes(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// An event that samples every kind of branch, and has `sample_id_all`.
pub(crate) fn attr(sample_type: u64) -> Attr {
    let mut attr = [0; 16];
    (attr[0], attr[2], attr[3]) = (128 << 32, 1, sample_type);
    (attr[5], attr[9]) = (1 << 18, 8);
    attr
}

pub(crate) fn record(kind: u32, misc: u16, words: &[u64]) -> Vec<u8> {
    let size = 8 * (words.len() as u64 + 1);
    let header = size << 48 | u64::from(misc) << 32 | u64::from(kind);
    bytes([header].iter().chain(words).copied())
}

/// An exact sample of the first event, with the fields of [`SAMPLE_TYPE`].
#[cfg(test)]
pub(crate) fn sample(time: u64, ip: u64, access: [u64; 3], branches: &[[u64; 3]]) -> Vec<u8> {
    let [address, weight, source] = access;
    let start = [1, ip, 1 << 32 | 1, time, address, branches.len() as u64];
    let words = [&start, branches.as_flattened(), &[weight, source]].concat();
    record(9, 1 << 14 | if ip >> 63 == 0 { 2 } else { 1 }, &words)
}

/// A file whose events have the IDs 1, 2 and so on.
pub(crate) fn file(events: &[Attr], records: &[u8]) -> Vec<u8> {
    let count = events.len() as u64;
    let (attrs, entry) = (104 + 8 * count, 144);
    let data = [attrs + entry * count, records.len() as u64];
    let mut file = b"PERFILE2".to_vec();
    file.extend(bytes([104, entry, attrs, entry * count]));
    file.extend(bytes(data.into_iter().chain([0; 6]).chain(1..=count)));
    for (place, attr) in (0..).zip(events) {
        file.extend(bytes(attr.iter().copied().chain([104 + 8 * place, 8])));
    }
    file.extend(records);
    file
}
