// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Saving and restoring the device.

use super::counters::Progress;
use super::lbr::{Entry, Stack};
use super::metrics::Shares;
use super::registers::Register;
use super::{Backing, Device, Feature, Profile, Source};
use crate::sample::CounterId;
use crate::spec::ibs::X2APIC_EXTENDED_LVT0;
use crate::spec::lbr::{LBR_DEPTHS, LbrFormat};

const VERSION: u32 = 1;

/// All that the guest can observe of one vCPU's device. It holds no total of any source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct DeviceState {
    pub(super) version: u32,
    /// The PMU's generation.
    pub(super) model: String,
    /// By name, so that a later version's feature is refused by name.
    pub(super) features: Vec<String>,
    pub(super) general_counters: u8,
    /// The control registers, by MSR index.
    pub(super) controls: Vec<(u32, u64)>,
    /// Eight general counters, four fixed ones and IBS's.
    pub(super) counters: Vec<Progress>,
    /// The bits of the global status that belong to no counter.
    pub(super) status_flags: u64,
    /// The ring of branch records, whose length is the depth.
    pub(super) branches: Vec<Entry>,
    pub(super) youngest_branch: u8,
    pub(super) topdown: Shares,
    pub(super) pmi_pending: bool,
    pub(super) ibs_pending: bool,
}

/// Why saved state cannot be restored.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// Another release wrote the state, in a format that this one does not know.
    #[error("the saved PMU state has version {0}, which this release cannot read")]
    UnknownVersion(u32),
    /// The guest was using another model's PMU.
    #[error("the PMU state was saved from model `{saved}`, but this VM has `{offered}`")]
    ModelMismatch {
        /// The PMU that the guest was using.
        saved: String,
        /// The PMU of this VM.
        offered: String,
    },
    /// The guest was offered the feature of this name, and nothing backs it here.
    #[error("the guest would lose the PMU feature `{0}`, which is not available here")]
    LostFeature(String),
    /// The guest was offered more general counters than there are here.
    #[error("the guest has {saved} general counters, but only {offered} are available here")]
    LostCounters {
        /// The counters that the guest knows of.
        saved: u8,
        /// The counters of this VM.
        offered: u8,
    },
    /// The model has no such register, or the register cannot hold the value.
    #[error("the saved PMU state is corrupt: MSR {index:#x} cannot hold {value:#x}")]
    InvalidRegister {
        /// The MSR.
        index: u32,
        /// Its saved value.
        value: u64,
    },
    /// The named part of the state is one that no guest could have brought about.
    #[error("the saved PMU state is corrupt: invalid {0}")]
    Invalid(&'static str),
}

fn require(condition: bool, part: &'static str) -> Result<(), StateError> {
    condition.then_some(()).ok_or(StateError::Invalid(part))
}

impl DeviceState {
    /// The profile that the guest knows, if `offered` has all of it.
    fn profile_within(&self, offered: &Profile) -> Result<Profile, StateError> {
        if self.version != VERSION {
            return Err(StateError::UnknownVersion(self.version));
        }
        if self.model != offered.generation.name {
            return Err(StateError::ModelMismatch {
                saved: self.model.clone(),
                offered: offered.generation.name.to_owned(),
            });
        }
        let features = self.features.iter().map(|name| {
            let feature = name.parse::<Feature>().ok().filter(|&f| offered.has(f));
            feature.ok_or_else(|| StateError::LostFeature(name.clone()))
        });
        let backing = Backing {
            features: features.collect::<Result<_, _>>()?,
            general_counters: self.general_counters,
        };
        if self.general_counters > offered.general_counters() {
            return Err(StateError::LostCounters {
                saved: self.general_counters,
                offered: offered.general_counters(),
            });
        }
        // The guest tried the extra MSRs when it booted, and the state lists those that it found.
        let listed = |index| self.controls.iter().any(|control| control.0 == index);
        let profile = Profile::new(offered.identity(), backing).refusing(|msr| !listed(msr.index));
        require(
            profile.features() == backing.features
                && profile.general_counters() == backing.general_counters,
            "set of features",
        )?;
        Ok(profile)
    }
}

impl Device {
    pub(crate) fn state(&mut self, source: &mut dyn Source) -> DeviceState {
        self.sync(source);
        self.metrics.sync(source);
        let filtered = self.profile.msr_ranges().into_iter().flatten();
        let indices = filtered.chain([X2APIC_EXTENDED_LVT0]);
        let controls = indices.filter_map(|index| match self.register(index)? {
            Register::Control(control, _) => Some((index, *self.controls.slot(control))),
            _ => None,
        });
        DeviceState {
            version: VERSION,
            controls: controls.collect(),
            model: self.profile.generation.name.to_owned(),
            features: self
                .profile
                .features()
                .iter()
                .map(|f| f.to_string())
                .collect(),
            general_counters: self.profile.general_counters(),
            counters: self.counters.iter_mut().map(|c| *c.progress()).collect(),
            status_flags: self.flags,
            branches: self.branches.ring().to_vec(),
            youngest_branch: self.branches.top() as u8,
            topdown: self.metrics.shares,
            pmi_pending: self.pmi_pending,
            ibs_pending: self.ibs_pending,
        }
    }

    /// Continues from `state` on `source`, which has no counter configured and is untouched if this
    /// fails. The guest keeps the features that it had, even where `profile` has more.
    pub(crate) fn from_state(
        profile: Profile,
        state: &DeviceState,
        source: &mut dyn Source,
    ) -> Result<Self, StateError> {
        let mut device = Self::new(state.profile_within(&profile)?);
        for &(index, value) in &state.controls {
            match device.register(index) {
                Some(Register::Control(control, writable)) if control.accepts(value, writable) => {
                    *device.controls.slot(control) = value;
                }
                _ => return Err(StateError::InvalidRegister { index, value }),
            }
        }
        require(state.status_flags & !device.status_flags() == 0, "status")?;
        device.flags = state.status_flags;
        device.restore_branches(state)?;
        device.metrics.shares = state.topdown;
        device.pmi_pending = state.pmi_pending;
        require(
            !state.ibs_pending || device.profile.ibs().is_some(),
            "interrupt",
        )?;
        device.ibs_pending = state.ibs_pending;
        let counters = || CounterId::all().zip(&state.counters);
        require(
            state.counters.len() == CounterId::COUNT
                && counters().all(|(id, progress)| device.can_reach(id, progress)),
            "counter",
        )?;

        device.refresh(source);
        for (id, progress) in counters() {
            device.counters[id].restore(*progress, source);
        }
        Ok(device)
    }

    fn restore_branches(&mut self, state: &DeviceState) -> Result<(), StateError> {
        let (depth, top) = (state.branches.len(), usize::from(state.youngest_branch));
        let possible = match self.profile.lbr() {
            Some(LbrFormat::Architectural) => LBR_DEPTHS.contains(&(depth as u64)),
            _ => depth == self.branches.depth(),
        };
        require(possible && top < depth, "branch stack")?;
        self.branches = Stack::new(depth);
        self.branches.ring().copy_from_slice(&state.branches);
        self.branches.set_top(top);
        Ok(())
    }

    fn can_reach(&self, id: CounterId, progress: &Progress) -> bool {
        let (exists, can_be_precise) = match (id.general_number(), id.fixed_number()) {
            (Some(n), _) => (
                n < self.profile.general_counters(),
                self.profile.pebs().is_some(),
            ),
            (_, Some(n)) => (
                n < self.profile.fixed_counters(),
                self.profile.has_adaptive_pebs(),
            ),
            _ => (self.profile.ibs().is_some(), true),
        };
        let due_is_possible = progress
            .due
            .is_none_or(|due| can_be_precise || !due.precise);
        *progress == Progress::default() || exists && progress.is_valid() && due_is_possible
    }
}
