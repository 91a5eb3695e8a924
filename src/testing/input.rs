// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Turns a fuzzer's bytes into choices.

/// The bytes that are left. Beyond the end, every byte is zero.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a>(pub(crate) &'a [u8]);

impl<'a> Input<'a> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The next `len` bytes, or as many as there are.
    pub(crate) fn take(&mut self, len: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(len.min(self.0.len()));
        self.0 = rest;
        taken
    }

    fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut bytes, taken) = ([0; N], self.take(N));
        bytes[..taken.len()].copy_from_slice(taken);
        bytes
    }

    pub(crate) fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    pub(crate) fn word(&mut self) -> u64 {
        u64::from_le_bytes(self.array())
    }

    /// A number below `limit`, which is at most 65,536.
    pub(crate) fn below(&mut self, limit: u64) -> u64 {
        match limit {
            ..=256 => u64::from(self.byte()) % limit,
            _ => u64::from(u16::from_le_bytes(self.array())) % limit,
        }
    }

    /// False for a zero byte.
    pub(crate) fn one_in(&mut self, chances: u64) -> bool {
        self.below(chances) == chances - 1
    }

    pub(crate) fn bool(&mut self) -> bool {
        self.one_in(2)
    }

    pub(crate) fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    pub(crate) fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.bool().then(|| make(self))
    }

    /// Any number, but most likely a small one or one next to a power of two.
    pub(crate) fn number(&mut self) -> u64 {
        match self.below(5) {
            0 => self.below(40),
            1 => 1 << self.below(64),
            2 => u64::MAX >> self.below(64),
            3 => (u64::MAX << self.below(64)).wrapping_sub(self.below(16)),
            _ => self.word(),
        }
    }

    /// Up to three times, puts new bytes in place of a few of `bytes`, or cuts off the rest.
    pub(crate) fn damage(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..self.below(4) {
            let start = self.below(1 << 16) as usize % (bytes.len() + 1);
            let len = self.below(9) as usize;
            let removed = match self.below(8) {
                0..=4 => len,
                5 | 6 => self.below(9) as usize,
                _ => bytes.len(),
            };
            let end = bytes.len().min(start + removed);
            bytes.splice(start..end, self.take(len).iter().copied());
        }
    }
}
