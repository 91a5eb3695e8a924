// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One guest for each model and source. Each topic adds its cases to those that it needs.

use vm_pmu_guest_tests::{Plan, Suite};

use crate::tools::own_events;
use crate::{branches, counts, precise, translator};

/// `perf record` without the build IDs and BPF records, which take seconds under emulation.
pub const RECORD: &str = "perf record -B -N --no-bpf-event";

/// Runs the rest of a case so that nothing switches its program out.
pub const UNDISTURBED: &str = "echo 0 > /sys/kernel/debug/sched/fair_server/cpu0/runtime
    echo -1 > /proc/sys/kernel/sched_rt_runtime_us
    unswitched";

fn guest(plan: Plan, model: &str, counters: &str, topics: &[fn(Plan) -> Plan]) -> Plan {
    let plan = plan
        .options(["--model", model, "--counters", counters])
        .workloads(["unswitched"]);
    topics.iter().fold(plan, |plan, topic| topic(plan))
}

pub static ICX_EXACT: Suite = Suite::new("icx-exact", |plan| {
    guest(
        plan,
        "icx",
        "exact",
        &[branches::filters, branches::call_stacks],
    )
});

pub static SPR_EXACT: Suite = Suite::new("spr-exact", |plan| {
    let topics = [
        counts::sampling,
        counts::debugging,
        counts::at_a_frequency,
        branches::filters,
        branches::call_stacks,
        own_events::exactly,
    ];
    guest(plan, "spr", "exact", &topics)
});

pub static SPR_EXACT_ONCE: Suite = Suite::new("spr-exact-once", |plan| {
    guest(
        plan,
        "spr",
        "exact",
        &[counts::once_on_intel, translator::cases],
    )
    .options(["--cpus", "2"])
});

pub static SPR_EXACT_ONE_CPU: Suite = Suite::new("spr-exact-one-cpu", |plan| {
    guest(plan, "spr", "exact", &[counts::on_intel]).options(["--no-translator"])
});

pub static SPR_EXACT_TWO_CPUS: Suite = Suite::new("spr-exact-two-cpus", |plan| {
    guest(plan, "spr", "exact", &[counts::on_intel]).options(["--cpus", "2"])
});

pub static SRF_EXACT: Suite = Suite::new("srf-exact", |plan| {
    guest(
        plan,
        "srf",
        "exact",
        &[
            branches::counters,
            precise::memory_exactly,
            own_events::exactly,
        ],
    )
});

pub static ZEN4_EXACT: Suite = Suite::new("zen4-exact", |plan| {
    let topics = [
        counts::on_amd,
        counts::at_a_frequency,
        branches::on_amd,
        own_events::exactly,
    ];
    guest(plan, "zen4", "exact", &topics)
});

pub static ICX_CLOCK: Suite = Suite::new("icx-clock", |plan| {
    guest(
        plan,
        "icx",
        "clock",
        &[precise::memory, precise::registers, branches::kernel],
    )
});

pub static SPR_CLOCK: Suite = Suite::new("spr-clock", |plan| {
    let topics = [
        precise::memory,
        precise::registers,
        precise::sharing,
        branches::kernel,
        branches::ratio,
        own_events::by_the_clock,
    ];
    guest(plan, "spr", "clock", &topics)
});

pub static GNR_CLOCK: Suite = Suite::new("gnr-clock", |plan| {
    guest(plan, "gnr", "clock", &[precise::memory, precise::registers])
});

pub static ZEN4_CLOCK: Suite = Suite::new("zen4-clock", |plan| {
    guest(plan, "zen4", "clock", &[precise::memory, precise::on_amd])
});

/// Makes two tests of a function that checks one guest. CI runs the one for the first list.
macro_rules! on_guests {
    ($check:ident, long: [$($long:ident),+]) => {
        mod $check {
            #[test]
            #[ignore = "long"]
            fn long() {
                $(super::$check(&$crate::models::$long);)+
            }
        }
    };
    ($check:ident, [$($quick:ident),+], long: [$($long:ident),+]) => {
        mod $check {
            #[test]
            fn quick() {
                $(super::$check(&$crate::models::$quick);)+
            }

            #[test]
            #[ignore = "long"]
            fn long() {
                $(super::$check(&$crate::models::$long);)+
            }
        }
    };
}
pub(crate) use on_guests;

on_guests!(
    the_kernel_is_not_upset,
    [SPR_EXACT, SPR_EXACT_ONCE, ZEN4_CLOCK],
    long: [SRF_EXACT, SPR_CLOCK, SPR_EXACT_ONE_CPU, SPR_EXACT_TWO_CPUS, ICX_EXACT, ZEN4_EXACT, ICX_CLOCK, GNR_CLOCK]
);

fn the_kernel_is_not_upset(guest: &Suite) {
    guest.assert_clean_log();
}

on_guests!(
    exact_never_loses_the_guest,
    [SPR_EXACT, SPR_EXACT_ONCE],
    long: [SRF_EXACT, SPR_EXACT_ONE_CPU, SPR_EXACT_TWO_CPUS, ICX_EXACT, ZEN4_EXACT]
);

fn exact_never_loses_the_guest(guest: &Suite) {
    assert_eq!(guest.total("traces_lost"), 0);
}
