// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Tests that need no PMU and no KVM.

mod attributes;
mod files;
mod kernel;
mod pacing;
mod probe;
mod real_pmu;

use perf_event_open_sys::bindings::perf_event_attr;

use super::machine::Machine;
use super::*;
use crate::spec::event::Selector;
use crate::spec::identity::Vendor;
use crate::spec::models::Model;

fn cpu(vendor: Vendor, family: u32, model: u32) -> Identity {
    Identity {
        vendor,
        family,
        model,
        stepping: 0,
    }
}

fn machine(identity: Identity) -> Machine {
    let pmus = vec![4];
    Machine { identity, pmus }
}

/// A host on which every event works.
fn host(identity: Identity) -> HostPmu {
    HostPmu {
        general: 8,
        beside_fixed: 8,
        machine: machine(identity),
        ..HostPmu::flawless(identity)
    }
}

/// What `guest` means by `bits` in a selector register. Code zero stands for a fixed counter.
fn program(guest: Identity, bits: u64) -> Program {
    let selector = Selector {
        code: (bits & 0xff | bits >> 24 & 0xf00) as u16,
        umask: (bits >> 8) as u8,
        cmask: (bits >> 24) as u8,
        edge: bits & 1 << 18 != 0,
        invert: bits & 1 << 23 != 0,
        extra: None,
    };
    Program {
        event: guest.generation().classify(selector),
        rings: Rings::ALL,
        precise: false,
    }
}

/// The attributes of `event` on the first kind of core that `machine` has.
fn leader(machine: &Machine, event: &HostEvent) -> perf_event_attr {
    event.leader(machine.cores().next().unwrap())
}

#[test]
fn a_policy_reads_as_users_type_it_and_prints_as_it_reads() {
    for (typed, printed) in [
        ("default", "default"),
        (" Default , R1D1, ", "default,r01d1"),
        ("instructions,cycles,cycles", "cycles,instructions"),
        ("0x81d0,r0x1000001a0", "r81d0,r1000001a0"),
        ("all\n", "all"),
    ] {
        let policy: EventPolicy = typed.parse().unwrap();
        assert_eq!(policy.to_string(), printed);
        assert_eq!(printed.parse(), Ok(policy));
    }
    // Bare digits could be decimal, and a counter mask is no part of an event's name.
    for word in ["", "cycle", "1d1", "r", "r10001d1", "cycles:u", "lbr"] {
        let error = word.parse::<EventPolicy>().unwrap_err().to_string();
        assert!(error.contains(&format!("`{word}`: choose from")), "{error}");
    }
}

#[test]
fn a_policy_allows_what_it_names() {
    use Model::{Icx, Spr, Srf, Zen4};
    let table: [(_, _, &[u64], &[u64]); 10] = [
        (
            "default",
            Spr,
            &[
                0x100, 0x200, 0x300, 0x400, 0x412e, 0x1a4, 0x10ad, 0x1cd, 0x8203, 0x100_00c0,
            ],
            &[0x01d1, 0x012a, 0x01cb, 0x023c],
        ),
        ("default", Icx, &[0x104_010d, 0x82d0], &[0x01b7, 0x013c]),
        ("default", Srf, &[0x71, 0x74, 0x5d0], &[0x0174]),
        ("default", Zen4, &[0x76, 0x964, 0x1_0000_01a0], &[0x1a0]),
        // What rr, AutoFDO and PAPI count.
        (
            "default",
            Spr,
            &[0x11c4, 0x01c4, 0x20c4, 0x80c4, 0x11c5, 0x01c7, 0x21d0],
            &[0x11d0],
        ),
        ("default", Zen4, &[0xd1, 0x0825, 0xc4, 0xff03], &[0x2c]),
        ("branches", Srf, &[0xc4, 0x7ec4, 0xc0c4], &[0xc5, 0xebc4]),
        ("cycles,r01d1", Spr, &[0x200, 0x3c, 0x1d1], &[0x100, 0x2d1]),
        ("memory", Spr, &[0x81d0, 0x2cd], &[0x400, 0x10ad]),
        ("all", Spr, &[0x012a, 0xc0], &[]),
    ];
    for (list, model, allowed, refused) in table {
        let (policy, guest) = (list.parse::<EventPolicy>().unwrap(), model.identity());
        for bits in allowed.iter().chain(refused) {
            let event = program(guest, *bits).event;
            let verdict =
                policy.allows(guest.generation(), event.selector, base_kind(guest, event));
            assert_eq!(verdict, allowed.contains(bits), "{list} {model} {bits:x}");
        }
    }
}

#[test]
fn a_guest_is_offered_only_what_the_host_and_the_policy_leave() {
    use crate::device::Feature::{Cycles, Instructions, Topdown};
    let (spr, zen4) = (Model::Spr.identity(), Model::Zen4.identity());
    let default = EventPolicy::default();
    let offers = |on: Model, policy, feature| {
        let backing = host(on.identity()).backing(spr, policy);
        backing.features.contains(feature)
    };
    assert!(offers(Model::Gnr, &default, Topdown));
    assert!(!offers(Model::Icx, &default, Topdown));
    let cycles = "cycles".parse().unwrap();
    assert!(offers(Model::Spr, &cycles, Cycles) && !offers(Model::Spr, &cycles, Instructions));

    let mut amd = host(zen4);
    (amd.general, amd.beside_fixed) = (6, 3);
    assert_eq!(amd.backing(zen4, &default).general_counters, 6);
    assert_eq!(amd.backing(spr, &default).general_counters, 3);
    assert_eq!(amd.available(), 0x3f);
    let mut watched = host(spr);
    watched.beside_fixed = 7;
    assert_eq!(watched.available(), 0xd_0000_00ff);
}
