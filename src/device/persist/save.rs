// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Saves the device.

use super::v1::{DeviceState, VERSION};
use crate::device::pmu::Device;
use crate::device::registers::Register;
use crate::device::source::Source;
use crate::spec::ibs::X2APIC_EXTENDED_LVT0;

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
            counters: self
                .counters
                .iter_mut()
                .map(|c| (*c.progress()).into())
                .collect(),
            status_flags: self.flags,
            branches: self.branches.ring().to_vec(),
            youngest_branch: self.branches.top() as u8,
            topdown: self.metrics.shares.into(),
            pmi_pending: self.pmi_pending,
            ibs_pending: self.ibs_pending,
        }
    }
}
