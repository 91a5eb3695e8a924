// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The cases that must pass, given what the library offers the guest.

use vm_pmu::{Counters, Feature, Features, Model};

use super::guest::CASES;

/// The cases that may not be skipped.
pub fn cases(model: Option<Model>, counters: Counters, features: Features) -> Vec<&'static str> {
    let has = |feature| features.contains(feature);
    let fixed = |number| model.is_some_and(|model| number < model.fixed_counters());
    let pebs = has(Feature::Precise) && model.is_some_and(Model::has_pebs);
    let hardware = counters == Counters::Hardware;
    let is_required = |name: &&str| match *name {
        "ref-cycles" | "fixed-2" => fixed(2) && has(Feature::RefCycles),
        "instructions" => has(Feature::Instructions),
        "branches" => has(Feature::Branches),
        "branch-misses" => has(Feature::BranchMisses),
        "cache-references" => has(Feature::CacheReferences),
        "cache-misses" => has(Feature::CacheMisses),
        "topdown" | "fixed-3" => fixed(3) && has(Feature::Topdown),
        "rings" => counters != Counters::Exact,
        // Linux knows the encoding on performance cores, which are those with a fourth counter.
        "pseudo-encoding" => fixed(3) && has(Feature::Instructions),
        "fixed-0" => fixed(0) && has(Feature::Instructions),
        "fixed-1" | "pseudo-on-general" => fixed(1),
        "pebs-basic" | "pebs-large" | "pebs-registers" | "pebs-xmm" => pebs,
        "load-addresses" | "store-addresses" => pebs,
        "pebs-branches" | "pebs-all-groups" => pebs && has(Feature::Lbr),
        "ibs-op" | "ibs-addresses" | "ibs-fetch" => {
            has(Feature::Precise) && model.is_some() && !pebs
        }
        "memory-levels" => has(Feature::MemoryLevels),
        "lbr-order" | "lbr-filter" => has(Feature::Lbr),
        "lbr-call-stack" => has(Feature::LbrCallStack),
        "lbr-mispredict" => has(Feature::LbrMispredict),
        "lbr-cycles" => has(Feature::LbrCycles),
        "lbr-counters" => has(Feature::LbrCounters),
        "host-counts" | "host-cost" => hardware,
        "host-overflows" => hardware && has(Feature::Instructions),
        "host-constraints" => hardware && has(Feature::Branches),
        "host-topdown" => hardware && fixed(3) && has(Feature::Topdown),
        "host-records" => hardware && model.is_some() && has(Feature::Precise),
        _ => true,
    };
    CASES
        .iter()
        .map(|case| case.0)
        .filter(is_required)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case_is_required_of_some_model_on_a_host_that_backs_all() {
        let all = Features::from_iter(Feature::ALL.iter().copied());
        let of = |model: &Model| cases(Some(*model), Counters::Hardware, all);
        let required = Vec::from_iter(Model::ALL.iter().flat_map(of));
        for (name, _) in CASES {
            assert!(required.contains(&name), "{name}");
        }
    }

    #[test]
    fn precise_cases_follow_the_vendor() {
        let features = Features::from_iter([Feature::Precise]);
        for (model, pebs, ibs) in [
            (Some(Model::Srf), true, false),
            (Some(Model::Zen5), false, true),
            (None, false, false),
        ] {
            let cases = cases(model, Counters::Clock, features);
            assert_eq!(
                ["pebs-basic", "ibs-op"].map(|c| cases.contains(&c)),
                [pebs, ibs]
            );
            assert!(cases.contains(&"cycles") && !cases.contains(&"lbr-order"));
        }
    }
}
