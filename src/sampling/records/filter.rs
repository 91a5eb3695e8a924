// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps whatever may be the host's own from the guest.
//!
//! The host's perf marks a sample as a guest's by where the interrupt landed, so what ran just
//! before the VM entry can carry that mark. A guest can map any address that it likes, so its page
//! tables alone prove nothing. Hence only the lower half passes, where the host's kernel never runs.

use iced_x86::FlowControl;

use crate::guest::{Access, Cpu, Vcpu};
use crate::sample::{Branch, BranchKind, BranchStack, Ring, Sample};
use crate::sampling::perf::record::ring_of;
use crate::trace::decode;

/// The most bytes of code between one taken branch and the next.
const LONGEST_RUN: u64 = 1024;

/// The part of `sample` that is the guest's, if its instruction is.
pub(super) fn admit(mut sample: Sample, vcpu: &dyn Vcpu) -> Option<Sample> {
    let address = sample.memory.and_then(|access| access.address);
    if !reaches(vcpu, sample.ip, Access::Execute)
        || address.is_some_and(|address| !reaches(vcpu, address, Access::Read))
    {
        return None;
    }
    sample.branch = sample.branch.and_then(|branch| confirm(branch, vcpu));
    sample.branches = (sample.branches.take()).map(|stack| leading_to(&sample, &stack, vcpu));
    Some(sample)
}

fn reaches(vcpu: &dyn Vcpu, address: u64, access: Access) -> bool {
    ring_of(address) == Ring::User && vcpu.linear().translate(address, access, Ring::User).is_ok()
}

/// `branch` with its kind, if the guest's code holds it.
pub(super) fn confirm(branch: Branch, vcpu: &dyn Vcpu) -> Option<Branch> {
    if ring_of(branch.from) != Ring::User || !reaches(vcpu, branch.to, Access::Execute) {
        return None;
    }
    let cpu = Cpu {
        rip: branch.from,
        cs_base: 0,
        ring: Ring::User,
        ..*vcpu.cpu()
    };
    let instruction = decode(&vcpu.linear(), &cpu).ok()?;
    let leads_there = instruction.near_branch_target() == branch.to;
    let kind = match instruction.flow_control() {
        FlowControl::ConditionalBranch if leads_there => BranchKind::Conditional,
        FlowControl::UnconditionalBranch if leads_there => BranchKind::DirectJump,
        FlowControl::Call if leads_there => BranchKind::DirectCall,
        FlowControl::IndirectBranch => BranchKind::IndirectJump,
        FlowControl::IndirectCall => BranchKind::IndirectCall,
        FlowControl::Return => BranchKind::Return,
        _ => return None,
    };
    Some(Branch {
        kind: Some(kind),
        ..branch
    })
}

/// The youngest branches of `stack`, as far back as they form one path to the sample.
///
/// What precedes the last VM entry is the VMM's own, and leads somewhere else.
fn leading_to(sample: &Sample, stack: &BranchStack, vcpu: &dyn Vcpu) -> BranchStack {
    let branches = stack.youngest_first();
    // A precise record includes its own instruction.
    let own = branches
        .first()
        .filter(|b| sample.exact && b.from == sample.ip);
    let mut reached = own.map_or(sample.ip, |branch| branch.to);
    let follow = |branch: &Branch| {
        let run = std::mem::replace(&mut reached, branch.from).checked_sub(branch.to)?;
        confirm(*branch, vcpu).filter(|_| run <= LONGEST_RUN)
    };
    branches.iter().map_while(follow).collect()
}
