// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a PMU offers its guest.

use std::fmt;
use std::str::FromStr;

macro_rules! features {
    ($($(#[$doc:meta])* $feature:ident = $name:literal,)*) => {
        /// Something that a source can back, and so a guest may be offered.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Feature {
            $($(#[$doc])* $feature,)*
        }

        impl Feature {
            /// Every feature.
            pub const ALL: &[Self] = &[$(Self::$feature),*];

            /// The name in messages and saved state.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$feature => $name,)*
                }
            }
        }
    };
}

features! {
    /// Core cycles.
    Cycles = "cycles",
    /// Cycles at a constant rate.
    RefCycles = "ref-cycles",
    /// Retired instructions.
    Instructions = "instructions",
    /// Retired branches.
    Branches = "branches",
    /// Mispredicted branches.
    BranchMisses = "branch-misses",
    /// References to the last-level cache.
    CacheReferences = "cache-references",
    /// Misses of the last-level cache.
    CacheMisses = "cache-misses",
    /// Pipeline slots and their top-down shares.
    Topdown = "topdown",
    /// Precise samples, as PEBS records or IBS op samples.
    Precise = "precise",
    /// Cache levels and latencies in precise samples.
    MemoryLevels = "memory-levels",
    /// Branch records.
    Lbr = "lbr",
    /// Branch records in call-stack mode.
    LbrCallStack = "lbr-call-stack",
    /// The misprediction flag of branch records.
    LbrMispredict = "lbr-mispredict",
    /// The cycle count of branch records.
    LbrCycles = "lbr-cycles",
    /// Event counts in branch records.
    LbrCounters = "lbr-counters",
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is not among the choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {what} `{name}`: choose from {choices}")]
#[non_exhaustive]
pub struct UnknownName {
    what: &'static str,
    name: String,
    choices: String,
}

impl UnknownName {
    /// The one of `choices` that is called `name`, in any case.
    pub(crate) fn choose<T: Copy + fmt::Display>(
        what: &'static str,
        name: &str,
        choices: &[T],
    ) -> Result<T, Self> {
        let names: Vec<_> = choices.iter().map(T::to_string).collect();
        let found = names
            .iter()
            .position(|n| n.eq_ignore_ascii_case(name.trim()));
        found.map(|index| choices[index]).ok_or_else(|| Self {
            what,
            name: name.to_owned(),
            choices: names.join(", "),
        })
    }
}

impl FromStr for Feature {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        UnknownName::choose("feature", name, Self::ALL)
    }
}

/// A set of [`Feature`]s.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Features(u32);

impl Features {
    /// Whether `feature` is in the set.
    pub fn contains(self, feature: Feature) -> bool {
        self.0 & 1 << feature as u32 != 0
    }

    /// The features in the set.
    pub fn iter(self) -> impl Iterator<Item = Feature> {
        Feature::ALL
            .iter()
            .copied()
            .filter(move |f| self.contains(*f))
    }

    /// The features in both sets.
    #[must_use]
    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl FromIterator<Feature> for Features {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        Self(features.into_iter().fold(0, |set, f| set | 1 << f as u32))
    }
}

impl fmt::Debug for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

/// What a source can back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Backing {
    pub(crate) features: Features,
    /// The most general counters that can run at once.
    pub(crate) general_counters: u8,
}
