// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Names for a vCPU's counters.

/// A general counter, a fixed counter or the IBS op counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CounterId(u8);

impl CounterId {
    pub(crate) const MAX_GENERAL: u8 = 8;
    pub(crate) const MAX_FIXED: u8 = 4;
    pub(crate) const IBS_OP: Self = Self(Self::MAX_GENERAL + Self::MAX_FIXED);
    /// One more than the highest [`index`](Self::index).
    pub(crate) const COUNT: usize = Self::IBS_OP.index() + 1;

    pub(crate) fn general(number: u32) -> Option<Self> {
        let number = u8::try_from(number).ok()?;
        (number < Self::MAX_GENERAL).then_some(Self(number))
    }

    pub(crate) fn fixed(number: u32) -> Option<Self> {
        let number = u8::try_from(number).ok()?;
        (number < Self::MAX_FIXED).then(|| Self(Self::MAX_GENERAL + number))
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..=Self::IBS_OP.0).map(Self)
    }

    pub(crate) fn general_number(self) -> Option<u8> {
        (self.0 < Self::MAX_GENERAL).then_some(self.0)
    }

    pub(crate) fn fixed_number(self) -> Option<u8> {
        let number = self.0.checked_sub(Self::MAX_GENERAL)?;
        (number < Self::MAX_FIXED).then_some(number)
    }

    /// This counter's place in an array of [`COUNT`](Self::COUNT) elements.
    pub(crate) const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A set of counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CounterSet(u16);

impl CounterSet {
    pub(crate) fn of(counter: CounterId) -> Self {
        Self(1 << counter.0)
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn contains(self, counter: CounterId) -> bool {
        self.0 & Self::of(counter).0 != 0
    }

    pub(crate) fn insert(&mut self, counter: CounterId) {
        self.0 |= Self::of(counter).0;
    }

    pub(crate) fn remove(&mut self, counter: CounterId) {
        self.0 &= !Self::of(counter).0;
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = CounterId> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let lowest = (rest != 0).then(|| CounterId(rest.trailing_zeros() as u8))?;
            rest &= rest - 1;
            Some(lowest)
        })
    }
}

impl FromIterator<CounterId> for CounterSet {
    fn from_iter<I: IntoIterator<Item = CounterId>>(counters: I) -> Self {
        let mut set = Self::default();
        counters.into_iter().for_each(|id| set.insert(id));
        set
    }
}
