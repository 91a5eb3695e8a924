// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! AMD's register map.

use super::counters::Setting;
use super::ibs;
use super::profile::Profile;
use super::registers::{Control, Controls, Part, Register, Width, decode_select, flag, global_bit};
use super::unmeasured::Unmeasured;
use crate::sample::CounterId;
use crate::spec::amd::*;
use crate::spec::intel::{
    DEBUGCTL_BTF, DEBUGCTL_BUS_LOCK_DETECT, DEBUGCTL_FREEZE_LBRS_ON_PMI,
    DEBUGCTL_FREEZE_PERFMON_ON_PMI, DEBUGCTL_LBR, GLOBAL_COUNTERS_FROZEN, GLOBAL_LBR_FROZEN,
    IA32_DEBUGCTL,
};
use crate::spec::lbr::LBR_SELECT_FILTERS;

/// The bits of DebugCtl that are the hypervisor's. Its LBR bit is for the one old branch pair.
pub(super) const DEBUGCTL_FORWARDED: u64 = DEBUGCTL_LBR | DEBUGCTL_BTF | DEBUGCTL_BUS_LOCK_DETECT;

const SELECT_WRITABLE: u64 = PerfCtl::new()
    .with_low(u32::MAX)
    .with_event_high(0xf)
    .with_guest_only(true)
    .with_host_only(true)
    .into_bits();

pub(super) fn register(profile: &Profile, index: u32) -> Option<Register> {
    counter_register(profile, index)
        .or_else(|| global_register(profile, index))
        .or_else(|| lbr_register(profile, index))
        .or_else(|| ibs::register(profile.ibs()?, index))
}

fn counter_register(profile: &Profile, index: u32) -> Option<Register> {
    let legacy = u32::from(LEGACY_COUNTERS);
    let (number, is_counter) = match index.wrapping_sub(PERF_LEGACY_CTL0) {
        offset if offset < 2 * legacy => (offset % legacy, offset >= legacy),
        _ => (index.checked_sub(PERF_CTL0)? / 2, index % 2 == 1),
    };
    let id = profile.general(number)?;
    Some(if is_counter {
        Register::Counter(id, Width::Truncated)
    } else {
        Register::Control(Control::Select(id.general_number()?), SELECT_WRITABLE)
    })
}

/// The bits of the global status that belong to no counter.
pub(super) fn status_flags(profile: &Profile) -> u64 {
    flag(
        profile.lbr().is_some(),
        GLOBAL_LBR_FROZEN | GLOBAL_COUNTERS_FROZEN,
    )
}

fn global_register(profile: &Profile, index: u32) -> Option<Register> {
    let counters = profile.general_bits();
    let freezes = DEBUGCTL_FREEZE_LBRS_ON_PMI | DEBUGCTL_FREEZE_PERFMON_ON_PMI;
    Some(match index {
        _ if profile.generation.version < 2 => return None,
        PERF_CNTR_GLOBAL_STATUS => Register::Status,
        PERF_CNTR_GLOBAL_CTL => Register::Control(Control::Global, counters),
        // Linux acknowledges an interrupt by writing every bit that is not left over.
        PERF_CNTR_GLOBAL_STATUS_CLR => Register::StatusClear(u64::MAX),
        PERF_CNTR_GLOBAL_STATUS_SET => Register::StatusSet(counters | status_flags(profile)),
        IA32_DEBUGCTL => {
            let writable =
                DEBUGCTL_FORWARDED | DEBUG_CTL_PINS | flag(profile.lbr().is_some(), freezes);
            Register::Control(Control::Debug, writable)
        }
        _ => return None,
    })
}

fn lbr_register(profile: &Profile, index: u32) -> Option<Register> {
    let depth = u32::from(profile.lbr()?.depth());
    match index {
        LBR_SELECT => Some(Register::Control(Control::LbrSelect, LBR_SELECT_FILTERS)),
        DEBUG_EXTN_CTL => Some(Register::Control(Control::LbrCtl, DEBUG_EXTN_CTL_LBR_EN)),
        _ => {
            let offset = index.checked_sub(LAST_BRANCH_STACK_FROM0)?;
            let (age, part) = (offset / 2, [Part::From, Part::To][offset as usize % 2]);
            (age < depth).then_some(Register::Branch(age, part))
        }
    }
}

/// The register that RDPMC reads.
pub(super) fn rdpmc_register(profile: &Profile, ecx: u32) -> Option<Register> {
    let id = profile.general(ecx)?;
    Some(Register::Counter(id, Width::Truncated))
}

pub(super) fn setting(profile: &Profile, controls: &Controls, id: CounterId) -> Setting {
    if id == CounterId::IBS_OP {
        return ibs::setting(controls.ibs_op.into());
    }
    let Some(number) = id.general_number() else {
        return Setting::default();
    };
    let ctl = PerfCtl::from_bits(controls.select[usize::from(number)]);
    let (mut selector, setting) = decode_select(u64::from(ctl.low()).into());
    selector.code |= ctl.event_high() << 8;
    let guest_only = ctl.guest_only() && !ctl.host_only();
    let counts = selector.code != EVENT_MERGE && !guest_only;
    Setting {
        event: counts.then(|| profile.generation.classify(selector)),
        released: controls.global & global_bit(id) != 0,
        refusal: guest_only.then_some(Unmeasured::NestedGuests),
        ..setting
    }
}
