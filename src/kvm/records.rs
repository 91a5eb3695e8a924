// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Chooses the records that a VM gets: the host's, a file's, or none.

#![cfg_attr(not(feature = "host-records"), allow(unused_variables))]

#[cfg(feature = "host-records")]
mod probe;

#[cfg(feature = "host-records")]
pub(super) use self::probe::Findings;
use super::config::{Config, Counters};
use super::error::Error;
use crate::device::Features;
use crate::sampling::Provider;
#[cfg(feature = "host-records")]
use crate::sampling::records::{HostRecords, ProvenSamplers};
#[cfg(feature = "replay")]
use crate::sampling::records::{Replay, Replaying};
use crate::spec::event::EventKind;
use crate::sys::Kick;
use crate::warnings::Warnings;

/// A build without the host's records probes none.
#[cfg(not(feature = "host-records"))]
#[derive(Clone, Debug, Default)]
pub(super) struct Findings {}

impl Findings {
    #[cfg(not(feature = "host-records"))]
    pub(super) fn probe(
        _: &kvm_ioctls::Kvm,
        _: Option<&crate::counting::hardware::HostPmu>,
    ) -> Result<Self, Error> {
        Ok(Self {})
    }

    /// The records of a VM, and the notes on them.
    pub(super) fn choose(
        &self,
        counters: Counters,
        config: &Config,
    ) -> Result<(RecordSource, Vec<String>), Error> {
        if let Some(replay) = config.read_replay()? {
            return Ok(replay);
        }
        #[cfg(feature = "host-records")]
        if config.host_records && counters != Counters::Exact {
            let mut usable = self.usable.clone();
            if !config.events.allows_kind(EventKind::Loads) {
                for (_, fields) in &mut usable.proven {
                    (fields.address, fields.levels) = (false, false);
                }
            }
            return Ok((RecordSource::Host(usable), self.notes.clone()));
        }
        Ok((RecordSource::None, Vec::new()))
    }
}

impl Config {
    /// Finds the faults that need no host to be found, as [`VmPmu::new`](crate::VmPmu::new) would.
    pub fn check(&self) -> Result<(), Error> {
        #[cfg(feature = "tracer")]
        super::decoder::check()?;
        #[cfg(not(feature = "tracer"))]
        if self.counters == Some(Counters::Exact) {
            return Err(super::error::EXACT_NOT_BUILT);
        }
        self.read_replay().map(drop)
    }

    /// The recording, and a note on it.
    #[cfg(feature = "replay")]
    fn read_replay(&self) -> Result<Option<(RecordSource, Vec<String>)>, Error> {
        let Some(path) = self.replay.clone() else {
            return Ok(None);
        };
        let replay = Replay::open(&path).map_err(|source| Error::Replay { path, source })?;
        let (count, fields) = (replay.samples, replay.fields.names());
        let note = format!("the guest gets {count} samples of a recording, with {fields}");
        Ok(Some((RecordSource::Replay(replay), vec![note])))
    }

    #[cfg(not(feature = "replay"))]
    fn read_replay(&self) -> Result<Option<(RecordSource, Vec<String>)>, Error> {
        match self.replay {
            Some(_) => Err(Error::NotBuilt {
                setting: "Config::replay",
                feature: "replay",
            }),
            None => Ok(None),
        }
    }
}

/// Where a VM's records come from.
pub(super) enum RecordSource {
    None,
    #[cfg(feature = "host-records")]
    Host(ProvenSamplers),
    #[cfg(feature = "replay")]
    Replay(Replay),
}

impl RecordSource {
    /// What the records add to the tracer's features.
    pub(super) fn features(&self) -> Features {
        match self {
            Self::None => Features::default(),
            #[cfg(feature = "host-records")]
            Self::Host(usable) => usable.features(),
            #[cfg(feature = "replay")]
            Self::Replay(replay) => replay.fields.features(),
        }
    }

    /// Keeps the host's measurements within what the guest is offered. A `native` guest's
    /// event codes are the host's.
    pub(super) fn fit(&mut self, features: Features, native: bool) {
        #[cfg(feature = "host-records")]
        if let Self::Host(usable) = self {
            usable.limit(features);
            usable.samplers.native = native;
        }
    }

    /// The share of the vCPU whose thread `kick` names.
    pub(super) fn provider(&self, kick: Kick, warnings: Warnings) -> Option<Box<dyn Provider>> {
        match self {
            Self::None => None,
            #[cfg(feature = "host-records")]
            Self::Host(usable) if usable.proven.is_empty() => None,
            #[cfg(feature = "host-records")]
            Self::Host(usable) => Some(Box::new(HostRecords::new(usable.clone(), kick, warnings))),
            #[cfg(feature = "replay")]
            Self::Replay(replay) => Some(Box::new(Replaying::new(replay.clone(), warnings))),
        }
    }
}
