// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The sample of an instruction that the tracer has just seen retire.

use crate::device::Overflow;
use crate::guest::Vcpu;
use crate::sample::Sample;
use crate::sampling::provider::{Answer, Provider, Stopped};
use crate::trace::Step;

/// Answers every overflow with this step, which left the vCPU's registers as they are.
pub(crate) struct Retired(pub(crate) Step);

impl Retired {
    pub(super) fn sample(&self, overflow: &Overflow, vcpu: &dyn Vcpu) -> Sample {
        let (step, kind) = (&self.0, overflow.program.event.kind);
        Sample {
            ring: step.ring,
            ip: step.pc,
            next_ip: Some(step.next),
            exact: step.causes(kind).is_some(),
            registers: Some(vcpu.cpu().registers),
            xmm: overflow.request.xmm.then(|| vcpu.xmm()).flatten(),
            memory: step.access(kind),
            branch: step.branch(),
            // One address cannot stand for those of many accesses.
            repeatable: !kind.is_access(),
            ..Sample::default()
        }
    }
}

impl Provider for Retired {
    fn ask(&mut self, overflow: &Overflow, guest: &mut Stopped) -> Answer {
        Answer::Sample(self.sample(overflow, guest.vcpu))
    }
}
