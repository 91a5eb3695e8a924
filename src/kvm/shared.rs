// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The part of the PMU that a VM's vCPUs share.

use kvm_bindings::CpuId;

use super::apicv::Apicv;
use super::config::{Config, Counters};
use super::entries::Entries;
use super::error::{Action, Error};
use super::host::{Host, Offer};
use super::records::RecordSource;
use crate::counting::clock::Clock;
#[cfg(feature = "tracer")]
use crate::counting::exact::Exact;
use crate::counting::hardware::Hardware;
use crate::counting::{Driver, EventWarnings, KickDriver};
use crate::device::{Feature, Profile};
use crate::sampling::{RateLimiter, Sampler};
use crate::spec::identity::Vendor;
use crate::sys::Kick;
use crate::warnings::Warnings;

/// One VM's configuration, and what follows from it.
pub(super) struct Shared {
    pub(super) config: Config,
    pub(super) profile: Profile,
    pub(super) host: Host,
    pub(super) offer: Offer,
    record_source: RecordSource,
    pub(super) warnings: Warnings,
    pub(super) apicv: Apicv,
}

impl Shared {
    pub(super) fn new(host: &Host, cpuid: &CpuId, config: &Config) -> Result<Self, Error> {
        let (profile, offer, record_source) = host.plan(cpuid, config)?;
        Ok(Self {
            config: config.clone(),
            host: host.clone(),
            profile,
            offer,
            record_source,
            warnings: Warnings::default(),
            apicv: Apicv::default(),
        })
    }

    pub(super) fn has_debug_store(&self) -> bool {
        self.profile.identity().vendor == Vendor::Intel
            && self.profile.features().contains(Feature::Precise)
    }

    /// Whether the source has to know how often the processor enters each vCPU.
    pub(super) fn needs_entries(&self) -> bool {
        self.offer.counters == Counters::Hardware
            && self.host.pmu().is_ok_and(|pmu| pmu.needs_entries())
    }

    /// Opens the source for the thread that `kick` names.
    pub(super) fn driver(
        &self,
        kick: Kick,
        tsc_khz: u32,
        entries: Option<Entries>,
    ) -> Result<Box<dyn Driver>, Error> {
        let look_ahead = self.config.look_ahead;
        let (identity, log) = (self.profile.identity(), || self.warnings.clone());
        let records = self.record_source.provider(kick, log());
        let limiter = RateLimiter::new(self.host.trap_cost, log());
        let warnings = EventWarnings::new(log(), identity.generation());
        Ok(match self.offer.counters {
            Counters::Hardware => {
                let (pmu, events) = (self.host.pmu()?.clone(), self.config.events.clone());
                let source = <Hardware>::new(kick, pmu, identity, events, warnings);
                let source = source.action("start the hardware source")?;
                let count = |entries: Entries| Box::new(move || entries.count()) as _;
                Box::new(KickDriver::new(
                    source.with_entries(entries.map(count)),
                    Sampler::new(records, limiter),
                    look_ahead,
                ))
            }
            Counters::Clock => {
                let source = Clock::new(kick, tsc_khz, self.host.trap_cost, warnings);
                let source = source.action("start the clock source")?;
                Box::new(KickDriver::new(
                    source,
                    Sampler::new(records, limiter),
                    look_ahead,
                ))
            }
            #[cfg(not(feature = "tracer"))]
            Counters::Exact => return Err(super::error::EXACT_NOT_BUILT),
            #[cfg(feature = "tracer")]
            Counters::Exact => {
                let sampler = Sampler::new(records, limiter.only_frequencies());
                let exact = Exact::new(sampler, look_ahead, warnings);
                #[cfg(feature = "translator")]
                let exact = exact.with_translator(
                    self.config
                        .translator
                        .clone()
                        .map(crate::translate::Translator::new),
                );
                Box::new(exact)
            }
        })
    }
}
