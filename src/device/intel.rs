// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Intel's register map.

use super::counters::Setting;
use super::features::Feature;
use super::profile::Profile;
use super::registers::{Control, Controls, Part, Register, Width, decode_select, flag, global_bit};
use super::unmeasured::Unmeasured;
use crate::sample::{CounterId, Rings};
use crate::spec::event::{EventKind, Selector};
use crate::spec::generation::Generation;
use crate::spec::intel::*;
use crate::spec::lbr::*;
use crate::spec::pebs::DATA_CFG_WRITABLE;

/// The bits of IA32_DEBUGCTL that are the hypervisor's to implement.
pub(super) const DEBUGCTL_FORWARDED: u64 = DEBUGCTL_BTF | DEBUGCTL_BUS_LOCK_DETECT | DEBUGCTL_RTM;

const DEBUGCTL_WRITABLE: u64 =
    DEBUGCTL_FORWARDED | DEBUGCTL_LBR | DEBUGCTL_FREEZE_LBRS_ON_PMI | DEBUGCTL_FREEZE_WHILE_SMM;

pub(super) fn register(profile: &Profile, index: u32) -> Option<Register> {
    counter_register(profile, index)
        .or_else(|| global_register(profile, index))
        .or_else(|| pebs_register(profile, index))
        .or_else(|| lbr_register(profile, index))
        .or_else(|| {
            let mut extra = profile.generation.extra_msrs.iter().enumerate();
            let (place, msr) = extra.find(|(_, msr)| msr.index == index)?;
            let register = Register::Control(Control::Extra(place), msr.writable);
            (!profile.refuses(index)).then_some(register)
        })
        .or_else(|| {
            (RAPL_MSRS.contains(&index) && profile.owns_msr(index)).then_some(Register::Constant(0))
        })
}

fn counter_register(profile: &Profile, index: u32) -> Option<Register> {
    let general = |first| profile.general(index.wrapping_sub(first));
    if let Some(id) = general(IA32_PMC0) {
        return Some(Register::Counter(id, Width::SignExtended));
    }
    let fixed = profile.fixed(index.wrapping_sub(IA32_FIXED_CTR0));
    if let Some(id) = general(IA32_A_PMC0).or(fixed) {
        return Some(Register::Counter(id, Width::Checked));
    }
    let number = general(IA32_PERFEVTSEL0)?.general_number()?;
    // Linux sets the TSX bits wherever CPUID has TSX, and CPUID is the embedder's.
    let writable = EventSelect::from_bits(u32::MAX.into())
        .with_in_tx(true)
        .with_in_txcp(true)
        .with_adaptive(profile.has_adaptive_pebs())
        .with_lbr_log(profile.has(Feature::LbrCounters) && number < LOGGED_COUNTERS);
    Some(Register::Control(Control::Select(number), writable.into()))
}

fn counter_bits(profile: &Profile) -> u64 {
    profile.general_bits() | ((1 << profile.fixed_counters()) - 1) << GLOBAL_FIXED_SHIFT
}

/// The bits of the global status that belong to no counter.
pub(super) fn status_flags(profile: &Profile) -> u64 {
    let freezes = GLOBAL_LBR_FROZEN | GLOBAL_COUNTERS_FROZEN;
    GLOBAL_PEBS_THRESHOLD
        | flag(profile.generation.version >= 4, freezes)
        | flag(profile.generation.metrics != 0, GLOBAL_PERF_METRICS)
}

fn global_register(profile: &Profile, index: u32) -> Option<Register> {
    let version = profile.generation.version;
    let status = counter_bits(profile) | status_flags(profile);
    Some(match index {
        IA32_PERF_GLOBAL_CTRL => {
            let metrics = status & GLOBAL_PERF_METRICS;
            Register::Control(Control::Global, counter_bits(profile) | metrics)
        }
        IA32_PERF_GLOBAL_STATUS => Register::Status,
        IA32_PERF_GLOBAL_STATUS_RESET => Register::StatusClear(status | GLOBAL_FOREIGN),
        IA32_PERF_GLOBAL_STATUS_SET if version >= 4 => Register::StatusSet(status),
        IA32_PERF_GLOBAL_INUSE if version >= 4 => Register::InUse,
        IA32_FIXED_CTR_CTRL => {
            let one = 0xf | flag(profile.has_adaptive_pebs(), FIXED_CTRL_ADAPTIVE);
            let all = (0..profile.fixed_counters()).map(|n| one << (4 * n)).sum();
            Register::Control(Control::Fixed, all)
        }
        IA32_DEBUGCTL => {
            let freeze = flag(version >= 4, DEBUGCTL_FREEZE_PERFMON_ON_PMI);
            Register::Control(Control::Debug, DEBUGCTL_WRITABLE | freeze)
        }
        IA32_PERF_METRICS => return metrics_register(profile),
        IA32_PERF_CAPABILITIES => Register::Constant(capabilities(profile)),
        _ => return None,
    })
}

fn metrics_register(profile: &Profile) -> Option<Register> {
    let unused_bits = 64 - 8 * u32::from(profile.generation.metrics);
    (profile.generation.metrics != 0).then(|| Register::Metrics(u64::MAX >> unused_bits))
}

fn capabilities(profile: &Profile) -> u64 {
    let pebs = profile.pebs().map_or(0, |pebs| {
        CAPABILITIES_PEBS_TRAP
            | CAPABILITIES_PEBS_REGISTERS
            | (pebs.format as u64) << CAPABILITIES_PEBS_FORMAT_SHIFT
    });
    profile.lbr().map_or(0, LbrFormat::capability)
        | pebs
        | CAPABILITIES_FULL_WIDTH_WRITES
        | flag(profile.has_adaptive_pebs(), CAPABILITIES_PEBS_BASELINE)
        | flag(profile.generation.metrics != 0, CAPABILITIES_PERF_METRICS)
}

fn pebs_register(profile: &Profile, index: u32) -> Option<Register> {
    let adaptive = profile.pebs()?.format.is_adaptive();
    let (control, writable) = match index {
        IA32_DS_AREA => (Control::DsArea, u64::MAX),
        IA32_PEBS_ENABLE if adaptive => (Control::PebsEnable, counter_bits(profile)),
        // The upper half enables load latency, which the event says as well.
        IA32_PEBS_ENABLE => (
            Control::PebsEnable,
            profile.general_bits() << 32 | profile.general_bits(),
        ),
        MSR_PEBS_DATA_CFG if adaptive => (Control::PebsDataCfg, DATA_CFG_WRITABLE),
        _ => return None,
    };
    Some(Register::Control(control, writable))
}

fn lbr_register(profile: &Profile, index: u32) -> Option<Register> {
    let format = profile.lbr()?;
    let entry = |firsts: [u32; 3]| {
        let parts = [Part::From, Part::To, Part::Info];
        let numbers = firsts.map(|first| index.wrapping_sub(first));
        let mut candidates = numbers.into_iter().zip(parts);
        candidates.find(|&(number, _)| number < format.depth().into())
    };
    match (format, index) {
        (LbrFormat::Architectural, IA32_LBR_CTL) => {
            let call_stack = flag(profile.has(Feature::LbrCallStack), LBR_CTL_CALL_STACK);
            let writable = LBR_CTL_EN | LBR_CTL_OS | LBR_CTL_USR | LBR_CTL_TYPES | call_stack;
            Some(Register::Control(Control::LbrCtl, writable))
        }
        (LbrFormat::Architectural, IA32_LBR_DEPTH) => Some(Register::LbrDepth),
        (LbrFormat::Architectural, _) => entry([IA32_LBR_FROM_0, IA32_LBR_TO_0, IA32_LBR_INFO_0])
            .map(|(age, part)| Register::Branch(age, part)),
        (LbrFormat::Legacy, MSR_LBR_SELECT) => Some(Register::Control(
            Control::LbrSelect,
            LBR_SELECT_FILTERS | LBR_SELECT_EN_CALLSTACK,
        )),
        (LbrFormat::Legacy, MSR_LASTBRANCH_TOS) => Some(Register::LbrTop),
        (LbrFormat::Legacy, _) => entry([
            MSR_LASTBRANCH_0_FROM_IP,
            MSR_LASTBRANCH_0_TO_IP,
            MSR_LBR_INFO_0,
        ])
        .map(|(place, part)| Register::RingEntry(place, part)),
        (LbrFormat::AmdV2, _) => None,
    }
}

/// The register that RDPMC reads.
pub(super) fn rdpmc_register(profile: &Profile, ecx: u32) -> Option<Register> {
    let id = match (ecx >> 16, ecx & 0xffff) {
        (RDPMC_GENERAL, number) => profile.general(number),
        (RDPMC_FIXED, number) => profile.fixed(number),
        (RDPMC_METRICS, 0) => return metrics_register(profile),
        _ => None,
    };
    id.map(|id| Register::Counter(id, Width::Checked))
}

pub(super) fn setting(profile: &Profile, controls: &Controls, id: CounterId) -> Setting {
    let mut setting = match (id.general_number(), id.fixed_number()) {
        (Some(number), _) => general_setting(profile, controls, number),
        (_, Some(number)) => fixed_setting(profile.generation, controls, number),
        _ => return Setting::default(),
    };
    let bit = global_bit(id);
    setting.released = controls.global & bit != 0;
    // Linux clears IA32_PEBS_ENABLE whenever it holds the counters, and sets it again before it
    // releases them. Telling its precise counters by another mark spares the source two changes of
    // program each time.
    let enabled = controls.pebs_enable & bit != 0;
    setting.precise = if profile.has_adaptive_pebs() {
        enabled || setting.adaptive && !setting.released
    } else {
        let marked = controls.ds_area != 0 && !setting.interrupts;
        id.general_number().is_some() && (enabled || marked && !setting.released)
    };
    setting
}

fn general_setting(profile: &Profile, controls: &Controls, number: u8) -> Setting {
    let generation = profile.generation;
    let select = EventSelect::from_bits(controls.select[usize::from(number)]);
    let (mut selector, setting) = decode_select(select);
    let mut extra = generation.extra_msrs.iter().zip(controls.extra);
    selector.extra = extra
        .find(|(msr, _)| msr.events.contains(&(select.into_bits() as u16)))
        .map(|(_, value)| value);
    let event = generation.classify(selector);
    let refusal = if select.in_tx() {
        Some(Unmeasured::Transactions)
    } else {
        // Its records state a cache level too, but Linux cannot be made to refuse it.
        let refused = event.kind == EventKind::StoreSampling && profile.refuses(MSR_PEBS_LD_LAT);
        refused.then_some(Unmeasured::StoreSampling)
    };
    Setting {
        // Code 0 names the fixed counters' events.
        event: (selector.code != 0 && refusal.is_none()).then_some(event),
        refusal,
        adaptive: select.adaptive(),
        logged: select.lbr_log(),
        ..setting
    }
}

fn fixed_setting(generation: &Generation, controls: &Controls, number: u8) -> Setting {
    let has = |bits| controls.fixed >> (4 * number) & bits != 0;
    let selector = Selector {
        umask: number + 1,
        ..Selector::default()
    };
    Setting {
        event: Some(generation.classify(selector)),
        rings: Rings {
            kernel: has(FIXED_CTRL_OS),
            user: has(FIXED_CTRL_USR),
        },
        enabled: has(FIXED_CTRL_OS | FIXED_CTRL_USR),
        interrupts: has(FIXED_CTRL_PMI),
        adaptive: has(FIXED_CTRL_ADAPTIVE),
        ..Setting::default()
    }
}
