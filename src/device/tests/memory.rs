// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Each format's encoding of a memory access, against the tables with which Linux decodes them.

use super::amd::{OP_CTL, OP_EN};
use super::*;
use crate::sample::Level::{self, *};
use crate::sample::Snoop::{self, Forwarded, Hit, HitModified, Miss, NotNeeded};
use crate::sample::{MemoryOp, Tlb};

/// The data source and latency of `access`, sampled by `event`.
fn pebs_fields(model: Model, event: u64, access: MemoryAccess) -> [u64; 2] {
    let mut rig = Rig::new(model);
    rig.start_buffer(32);
    rig.write(DATA_CFG, 1);
    rig.start_precise(0, ADAPTIVE | event, 1);
    rig.serve(1, Some(&memory_sample(access)));
    rig.drain()[5..7].try_into().unwrap()
}

/// IbsOpData, IbsOpData2 and IbsOpData3.
fn ibs_fields(identity: Identity, access: MemoryAccess) -> [u64; 3] {
    let mut rig = Rig::with(profile(identity, &[]));
    rig.write(OP_CTL, OP_EN | 1);
    rig.serve(16, Some(&memory_sample(access)));
    [2, 3, 4].map(|offset| rig.read(OP_CTL + offset))
}

/// The level, the hops if it is remote, and the snoop. Then the codes of the performance cores and
/// of Crestmont, and IbsOpData2 on Zen 4 and before it.
type Row = (Level, Option<u8>, Option<Snoop>, [u64; 4]);

#[rustfmt::skip]
const LEVELS: &[Row] = &[
    (L1,               None,    None,              [0x1, 0x1, 0x00, 0x00]),
    (BeyondL1,         None,    None,              [0x0, 0x0, 0x00, 0x00]),
    (FillBuffer,       None,    None,              [0x2, 0x2, 0x00, 0x00]),
    (L2,               None,    None,              [0x3, 0x3, 0x00, 0x00]),
    (L3,               None,    Some(NotNeeded),   [0x4, 0x4, 0x21, 0x22]),
    (L3,               None,    Some(Miss),        [0x5, 0x5, 0x21, 0x22]),
    (L3,               None,    Some(Hit),         [0x6, 0x6, 0x21, 0x22]),
    (L3,               None,    Some(Forwarded),   [0x6, 0x7, 0x21, 0x22]),
    (L3,               None,    Some(HitModified), [0x7, 0x8, 0x01, 0x02]),
    (PeerCache,        None,    None,              [0x6, 0x6, 0x21, 0x22]),
    (PeerCache,        Some(0), None,              [0x6, 0x7, 0x22, 0x22]),
    (PeerCache,        Some(0), Some(HitModified), [0x7, 0x8, 0x02, 0x02]),
    (PeerCache,        Some(1), None,              [0xc, 0xc, 0x35, 0x34]),
    (PeerCache,        Some(1), Some(HitModified), [0xd, 0x9, 0x15, 0x14]),
    (Dram,             None,    None,              [0xa, 0xa, 0x23, 0x23]),
    (Dram,             Some(1), None,              [0xb, 0xb, 0x33, 0x33]),
    (Dram,             Some(1), Some(Forwarded),   [0xb, 0xc, 0x33, 0x33]),
    (Dram,             Some(1), Some(HitModified), [0xb, 0xd, 0x13, 0x13]),
    (PersistentMemory, None,    None,              [0x8, 0xa, 0x26, 0x23]),
    (PersistentMemory, Some(1), None,              [0x9, 0xb, 0x36, 0x33]),
    (Cxl,              None,    None,              [0x8, 0xa, 0x60, 0x23]),
    (Cxl,              Some(1), None,              [0x9, 0xb, 0x70, 0x33]),
    (Io,               None,    None,              [0xe, 0xe, 0x27, 0x27]),
    (Uncached,         None,    None,              [0xf, 0xf, 0x00, 0x00]),
];

#[test]
fn every_level_gets_the_nearest_code() {
    for &(level, hops, snoop, expected) in LEVELS {
        let access = MemoryAccess {
            level: Some(level),
            remote: hops.is_some(),
            hops,
            snoop,
            ..MemoryAccess::default()
        };
        let codes = [
            pebs_fields(Model::Spr, 0x01cd, access)[0],
            pebs_fields(Model::Srf, 0x05d0, access)[0],
            ibs_fields(Model::Zen4.identity(), access)[1],
            ibs_fields(ZEN_3, access)[1],
        ];
        assert_eq!(codes, expected, "{access:?}");
    }
}

#[test]
fn flags_and_latencies_follow_the_model() {
    let access = MemoryAccess {
        address: Some(8),
        level: Some(L2),
        tlb: Some(Tlb::Miss),
        locked: Some(true),
        data_blocked: true,
        address_blocked: true,
        cache_latency: Some(0x12345),
        instruction_latency: Some(0x67),
        ..MemoryAccess::default()
    };
    assert_eq!(pebs_fields(Model::Icx, 0x01cd, access), [0x33, 0x12345]);
    assert_eq!(
        pebs_fields(Model::Gnr, 0x01cd, access),
        [0xf3, 0xffff_0000_0067]
    );
    assert_eq!(
        pebs_fields(Model::Srf, 0x05d0, access),
        [0xe3, 0xffff_0000_0067]
    );
    assert_eq!(ibs_fields(ZEN_5, access), [0x67_0000, 0, 0xffff_0002_808d]);

    let access = MemoryAccess {
        tlb: Some(Tlb::Miss),
        ..MemoryAccess::default()
    };
    assert_eq!(pebs_fields(Model::Spr, 0x01cd, access), [0x10, 0]);
    assert_eq!(pebs_fields(Model::Srf, 0x05d0, access), [0x40, 0]);
}

#[test]
fn only_the_store_sampling_event_gives_a_store_its_level() {
    let store = |level| MemoryAccess {
        op: MemoryOp::Store,
        level: Some(level),
        ..MemoryAccess::default()
    };
    for (model, event, beyond) in [
        (Model::Icx, 0x82d0, 0),
        (Model::Spr, 0x82d0, 0),
        (Model::Spr, 0x02cd, 3),
        (Model::Srf, 0x06d0, 3),
    ] {
        assert_eq!(pebs_fields(model, event, store(L1))[0], 1);
        assert_eq!(pebs_fields(model, event, store(L2))[0], beyond);
    }
}

#[test]
fn ibs_claims_no_level_that_was_not_measured() {
    const BEYOND_L2: u64 = 1 << 20 | 1 << 7;
    for (level, misses) in [
        (Some(L1), 0),
        (Some(L2), 1 << 7),
        (Some(FillBuffer), BEYOND_L2 | 1 << 16),
        (Some(Uncached), BEYOND_L2 | 1 << 14),
        (None, BEYOND_L2),
    ] {
        let access = MemoryAccess {
            level,
            ..MemoryAccess::default()
        };
        assert_eq!(
            ibs_fields(Model::Zen4.identity(), access),
            [0, 0, misses | 1]
        );
    }
}
