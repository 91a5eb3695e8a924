// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The cases. Each returns what it saw, an error, or the error that skips it.

mod branches;
mod counting;
mod host;
mod overflow;
mod precise;
mod rdpmc;

use anyhow::Result;

pub use self::host::HostFigures;
use crate::selftest::settings::Settings;

pub type Case = fn(&Settings) -> Result<String>;

/// Every case by name, in the order in which they run.
pub const CASES: [(&str, Case); 46] = [
    ("driver", counting::driver),
    ("cycles", counting::cycles),
    ("ref-cycles", counting::ref_cycles),
    ("instructions", counting::instructions),
    ("branches", counting::branches),
    ("branch-misses", counting::branch_misses),
    ("cache-references", counting::cache_references),
    ("cache-misses", counting::cache_misses),
    ("topdown", counting::topdown),
    ("rings", counting::rings),
    ("general-counters", counting::general_counters),
    ("pseudo-encoding", counting::pseudo_encoding),
    ("pseudo-on-general", counting::pseudo_on_general),
    ("rdpmc-kernel", rdpmc::kernel),
    ("rdpmc-user", rdpmc::user),
    ("rdpmc-invalid", rdpmc::invalid),
    ("overflow", overflow::overflow),
    ("fixed-0", overflow::fixed::<0>),
    ("fixed-1", overflow::fixed::<1>),
    ("fixed-2", overflow::fixed::<2>),
    ("fixed-3", overflow::fixed::<3>),
    ("stepping", overflow::stepping),
    ("pebs-basic", precise::pebs_basic),
    ("pebs-large", precise::pebs_large),
    ("pebs-registers", precise::pebs_registers),
    ("pebs-xmm", precise::pebs_xmm),
    ("pebs-branches", branches::in_pebs),
    ("pebs-all-groups", precise::pebs_all_groups),
    ("load-addresses", precise::load_addresses),
    ("store-addresses", precise::store_addresses),
    ("ibs-op", precise::ibs_op),
    ("ibs-addresses", precise::ibs_addresses),
    ("ibs-fetch", precise::ibs_fetch),
    ("memory-levels", precise::memory_levels),
    ("lbr-order", branches::order),
    ("lbr-filter", branches::filter),
    ("lbr-call-stack", branches::call_stack),
    ("lbr-mispredict", branches::mispredict),
    ("lbr-cycles", branches::cycles),
    ("lbr-counters", branches::counters),
    ("host-counts", host::compare::<0>),
    ("host-overflows", host::compare::<1>),
    ("host-constraints", host::compare::<2>),
    ("host-topdown", host::compare::<3>),
    ("host-records", host::compare::<4>),
    ("host-cost", host::compare::<5>),
];
