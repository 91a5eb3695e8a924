// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The processors whose PMU a guest can have. A new one is one file here, and one line in the list.

mod amd;
mod intel;
mod skx;
mod zen2;
mod zen3;

use std::fmt;

use super::generation::Generation;
use super::identity::{Identity, Vendor};

macro_rules! models {
    ($($model:ident in $file:ident: $doc:literal,)*) => {
        $(mod $file;)*

        /// A CPU whose PMU a guest can be given.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Model {
            $(#[doc = $doc] $model,)*
        }

        impl Model {
            /// Every model.
            pub const ALL: &[Self] = &[$(Self::$model),*];

            fn generation(self) -> &'static Generation {
                match self {
                    $(Self::$model => &$file::PMU,)*
                }
            }
        }
    };
}

models! {
    Icx in icx: "Intel Ice Lake-SP.",
    Spr in spr: "Intel Sapphire Rapids.",
    Gnr in gnr: "Intel Granite Rapids.",
    Srf in srf: "Intel Sierra Forest.",
    Zen4 in zen4: "AMD Zen 4 (Genoa).",
    Zen5 in zen5: "AMD Zen 5 (Turin).",
}

/// The PMUs that a guest gets under the embedder's own identity, but that cannot be named.
const UNNAMED: [&Generation; 3] = [&skx::PMU, &zen2::PMU, &zen3::PMU];

impl Model {
    /// The short name, such as `spr`.
    pub fn name(self) -> &'static str {
        self.generation().name
    }

    /// Whether its precise samples are Intel's PEBS records, rather than AMD's IBS samples.
    pub fn has_pebs(self) -> bool {
        self.generation().pebs.is_some()
    }

    /// The number of its fixed counters.
    pub fn fixed_counters(self) -> u8 {
        self.generation().fixed_counters
    }

    pub(crate) fn of(generation: &Generation) -> Option<Self> {
        (Self::ALL.iter().copied()).find(|model| model.name() == generation.name)
    }

    pub(crate) fn identity(self) -> Identity {
        let generation = self.generation();
        Identity {
            vendor: generation.vendor,
            family: generation.cpus.0,
            model: generation.imposed.0,
            stepping: generation.imposed.1,
        }
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Identity {
    /// The PMU that Linux expects here. An unlisted identity has architectural counters alone.
    pub(crate) fn generation(self) -> &'static Generation {
        let expected = |generation: &&Generation| {
            let (family, models) = generation.cpus;
            (generation.vendor, family) == (self.vendor, self.family)
                && models.iter().any(|range| range.contains(&self.model))
        };
        let named = Model::ALL.iter().map(|model| model.generation());
        (named.chain(UNNAMED).find(expected)).unwrap_or(match self.vendor {
            Vendor::Intel => &intel::PMU,
            Vendor::Amd => &amd::PMU,
        })
    }
}
