// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Restores the device, from state that may be corrupt or hostile.

use super::error::StateError;
use super::v1::{DeviceState, VERSION};
use crate::device::counters::Progress;
use crate::device::features::{Backing, Feature};
use crate::device::lbr::Stack;
use crate::device::pmu::Device;
use crate::device::profile::Profile;
use crate::device::registers::Register;
use crate::device::source::Source;
use crate::sample::CounterId;
use crate::spec::lbr::{LBR_DEPTHS, LbrFormat};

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
        device.metrics.shares = state.topdown.into();
        device.pmi_pending = state.pmi_pending;
        require(
            !state.ibs_pending || device.profile.ibs().is_some(),
            "interrupt",
        )?;
        device.ibs_pending = state.ibs_pending;
        let counters = || CounterId::all().zip(state.counters.iter().copied().map(Progress::from));
        require(
            state.counters.len() == CounterId::COUNT
                && counters().all(|(id, progress)| device.can_reach(id, &progress)),
            "counter",
        )?;

        device.refresh(source);
        for (id, progress) in counters() {
            device.counters[id].restore(progress, source);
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
