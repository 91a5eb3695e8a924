// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Stands in for the tracer in a build without one, where the guest is offered no records.

use super::provider::{Answer, Provider, Stopped};
use crate::device::Overflow;
use crate::trace::Watch;

/// Lets every overflow interrupt where the vCPU stands.
pub(crate) struct Untraced;

impl Untraced {
    pub(crate) fn new(_look_ahead: bool) -> Self {
        Self
    }

    pub(crate) fn is_running(&self) -> bool {
        false
    }

    pub(crate) fn is_tracing(&self) -> bool {
        false
    }

    pub(crate) fn take_watch(&mut self) -> Option<Watch> {
        None
    }
}

impl Provider for Untraced {
    fn ask(&mut self, _: &Overflow, _: &mut Stopped) -> Answer {
        Answer::Nothing
    }
}
