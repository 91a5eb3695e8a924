// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a host can back.

use std::sync::Arc;
use std::time::Duration;

use kvm_bindings::CpuId;
use kvm_ioctls::Kvm;

use super::config::{Config, Counters};
use super::cpuid::leaves_of;
use super::error::Error;
use super::laps::Laps;
use super::records::{Findings, RecordSource};
use super::trial::Trial;
use crate::counting::clock::{self, Pacer};
#[cfg(feature = "tracer")]
use crate::counting::exact;
use crate::counting::hardware::{HostPmu, Unusable};
use crate::device::{Backing, Feature, Features, Profile, identity_of};
use crate::spec::identity::Identity;
use crate::spec::intel::MSR_PEBS_LD_LAT;
use crate::spec::models::Model;

/// The findings of a probe of this machine. One probe serves any number of VMs.
#[derive(Clone, Debug)]
pub struct Host {
    pub(super) trap_cost: Duration,
    clock_event: Result<(), String>,
    pmu: Result<Arc<HostPmu>, Unusable>,
    records: Findings,
}

/// What a guest gets from a [`Host`], under one [`Config`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// Where counts come from.
    pub counters: Counters,
    /// The model whose PMU the guest sees. `None` for the architectural counters alone.
    pub model: Option<Model>,
    /// The number of general counters.
    pub general_counters: u8,
    /// What works.
    pub features: Features,
    /// Every other feature, and why it does not work.
    pub missing: Vec<(Feature, &'static str)>,
    /// The missing features that this model cannot hide. They read zero, or empty.
    pub unhidden: Features,
    /// What else a reader of the guest's numbers has to know.
    pub notes: Vec<String>,
}

impl Host {
    /// Runs a few known instructions in a throwaway VM, and tries the host's `perf_event`s.
    ///
    /// It fails where no PMU can work, with an error that names the cure.
    pub fn probe(kvm: &Kvm) -> Result<Self, Error> {
        let mut trial = Trial::new(kvm)?;
        trial.check_rdpmc()?;
        let pmu = HostPmu::probe(&mut Laps::new(kvm)).map(Arc::new);
        Ok(Self {
            trap_cost: trial.time_msr_trap()?,
            clock_event: Pacer::open_event(0).map(drop).map_err(|e| e.to_string()),
            records: Findings::probe(kvm, pmu.as_deref().ok())?,
            pmu,
        })
    }

    /// The findings on a machine that has KVM and nothing else.
    #[cfg(any(test, fuzzing))]
    pub(super) fn without_pmu() -> Self {
        Self {
            trap_cost: Duration::from_micros(2),
            clock_event: Ok(()),
            pmu: Err(Unusable::NoPmu),
            records: Findings::default(),
        }
    }

    /// The same, with a PMU on which everything works.
    #[cfg(test)]
    pub(super) fn with_pmu(identity: Identity) -> Self {
        Self {
            pmu: Ok(Arc::new(HostPmu::flawless(identity))),
            ..Self::without_pmu()
        }
    }

    pub(super) fn pmu(&self) -> Result<&Arc<HostPmu>, Error> {
        self.pmu.as_ref().map_err(|why| Error::NoSource {
            counters: Counters::Hardware,
            reason: why.to_string(),
        })
    }

    fn best_counters(&self) -> Counters {
        match self.pmu {
            Ok(_) => Counters::Hardware,
            Err(_) => Counters::Clock,
        }
    }

    /// Why the host's PMU is of no use, if it has one.
    pub(super) fn why_no_hardware(&self) -> Option<&Unusable> {
        self.pmu
            .as_ref()
            .err()
            .filter(|why| **why != Unusable::NoPmu)
    }

    /// The median time that this host takes to enter a guest and come back.
    pub fn trap_cost(&self) -> Duration {
        self.trap_cost
    }

    /// What a guest with this `cpuid` would get.
    pub fn offer(&self, cpuid: &CpuId, config: &Config) -> Result<Offer, Error> {
        Ok(self.plan(cpuid, config)?.1)
    }

    pub(super) fn plan(
        &self,
        cpuid: &CpuId,
        config: &Config,
    ) -> Result<(Profile, Offer, RecordSource), Error> {
        #[cfg(feature = "tracer")]
        super::decoder::check()?;
        let identity = (config.model.map(Model::identity))
            .or_else(|| identity_of(&leaves_of(cpuid)))
            .ok_or(Error::Cpuid(
                "names neither Intel nor AMD: set Config::model",
            ))?;
        if identity.is_hybrid() {
            return Err(Error::Cpuid(
                "names a hybrid processor, on which Linux expects two PMUs: set Config::model",
            ));
        }
        let counters = config.counters.unwrap_or_else(|| self.best_counters());
        let mut backed = self.backing(counters, identity, config)?;
        let (mut record_source, notes) = self.records.choose(counters, config)?;
        backed.features = backed
            .features
            .union(record_source.features())
            .without(not_built());
        let pinned = Backing {
            features: backed
                .features
                .intersection(config.baseline.unwrap_or(backed.features)),
            general_counters: backed
                .general_counters
                .min(config.max_counters.unwrap_or(u8::MAX)),
        };
        let profile = Profile::new(identity, pinned);
        let native = self
            .pmu()
            .is_ok_and(|pmu| pmu.machine.shares_codes_with(identity));
        record_source.fit(profile.features(), native);
        let profile = profile.refusing(|msr| match msr.index {
            MSR_PEBS_LD_LAT => {
                !profile.features().contains(Feature::MemoryLevels) && !config.force_mem_loads
            }
            _ => {
                !(counters == Counters::Hardware && native && config.events.allows_any(msr.events))
            }
        });
        let reason = |feature| {
            if !profile.supported().contains(feature) {
                "this model does not have it"
            } else if not_built().contains(feature) {
                "this build of vm-pmu lacks the Cargo feature `tracer`"
            } else if !backed.features.contains(feature) {
                let pmu = self.pmu().ok().filter(|_| counters == Counters::Hardware);
                pmu.and_then(|pmu| pmu.why_not(feature, identity, &config.events))
                    .unwrap_or_else(|| why_unbacked(counters, feature))
            } else if !pinned.features.contains(feature) {
                "the baseline leaves it out"
            } else {
                "it depends on another feature that is missing"
            }
        };
        let missing = Feature::ALL
            .iter()
            .filter(|f| !profile.features().contains(**f));
        let mut offer = Offer {
            counters,
            model: profile.model(),
            general_counters: profile.general_counters(),
            features: profile.features(),
            missing: missing
                .map(|feature| (*feature, reason(*feature)))
                .collect(),
            unhidden: profile.unhidden(),
            notes: self.notes(counters, identity, config)?,
        };
        offer.notes.extend(notes);
        Ok((profile, offer, record_source))
    }

    fn backing(
        &self,
        counters: Counters,
        guest: Identity,
        config: &Config,
    ) -> Result<Backing, Error> {
        match counters {
            Counters::Hardware => Ok(self.pmu()?.backing(guest, &config.events)),
            Counters::Clock => Ok(clock::backing()),
            #[cfg(not(feature = "tracer"))]
            Counters::Exact => Err(super::error::EXACT_NOT_BUILT),
            #[cfg(feature = "tracer")]
            Counters::Exact => Ok(exact::backing()),
        }
    }

    fn notes(
        &self,
        counters: Counters,
        guest: Identity,
        config: &Config,
    ) -> Result<Vec<String>, Error> {
        Ok(match counters {
            Counters::Hardware => self.pmu()?.notes(guest, &config.events),
            Counters::Clock => vec![
                "cycles are the guest's CPU time at the TSC's rate; a ring's share is estimated"
                    .into(),
                match &self.clock_event {
                    Ok(()) => "a cpu-clock event paces the samples".into(),
                    Err(error) => format!("a timer paces the samples, as cpu-clock gives: {error}"),
                },
                "any other event that the guest can open reads zero".into(),
            ],
            Counters::Exact => vec![
                "only ring 3 is counted, and a cycle is an instruction".into(),
                "loads, stores and kinds of branch count too; any other event reads zero".into(),
            ],
        })
    }
}

/// The features that this build can back on no host.
fn not_built() -> Features {
    use Feature::*;
    let traced = [
        Precise,
        MemoryLevels,
        Lbr,
        LbrCallStack,
        LbrMispredict,
        LbrCycles,
        LbrCounters,
    ];
    traced
        .into_iter()
        .filter(|_| cfg!(not(feature = "tracer")))
        .collect()
}

fn why_unbacked(counters: Counters, feature: Feature) -> &'static str {
    match (feature, counters) {
        (Feature::MemoryLevels | Feature::LbrMispredict | Feature::LbrCycles, _) => {
            "only the host's own records hold it, and the tracer cannot measure it"
        }
        (Feature::LbrCallStack | Feature::LbrCounters, _) => {
            "it needs every instruction traced, which only the exact source does"
        }
        (_, Counters::Hardware) => "the host's counters do not give it",
        (_, Counters::Exact) => "following the instructions does not show it; it takes a PMU",
        (_, Counters::Clock) => "the clock measures only time, as it is for hosts with no PMU",
    }
}

#[cfg(all(test, not(feature = "tracer")))]
mod tests_without_tracer {
    use super::*;

    fn offer(change: impl Fn(&mut Config)) -> Result<Offer, Error> {
        let host = Host {
            trap_cost: Duration::ZERO,
            clock_event: Ok(()),
            pmu: Err(Unusable::NoPmu),
            records: Findings::default(),
        };
        let mut config = Config::default();
        change(&mut config);
        let offer = host.offer(&CpuId::new(0).unwrap(), &config);
        assert_eq!(config.check().is_ok(), offer.is_ok());
        offer
    }

    #[test]
    fn records_are_hidden_with_the_reason() {
        for &model in Model::ALL {
            let offer = offer(|config| config.model = Some(model)).unwrap();
            assert!(offer.features.contains(Feature::Cycles));
            assert_eq!(
                offer.unhidden.intersection(not_built()),
                Features::default()
            );
            for feature in [Feature::Precise, Feature::Lbr] {
                let missing = offer.missing.iter().find(|missing| missing.0 == feature);
                assert!(missing.unwrap().1.contains("`tracer`"), "{model}");
            }
        }
    }

    #[test]
    fn exact_and_replay_name_their_cargo_features() {
        let refusal = |change: fn(&mut Config)| {
            let offer = offer(|config| {
                config.model = Some(Model::Spr);
                change(config);
            });
            offer.unwrap_err().to_string()
        };
        assert!(refusal(|config| config.counters = Some(Counters::Exact)).contains("`tracer`"));
        assert!(refusal(|config| config.replay = Some("perf.data".into())).contains("`replay`"));
    }
}
