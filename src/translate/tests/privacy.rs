// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a copy shows to other processes.

use super::*;
use crate::spec::x86::{PAGE_SIZE, PTE_USER};
use crate::translate::layout::{CODE, linear};
use crate::translate::memory::SPACES;
use crate::translate::rig::DATA;

const SECRET: &[u8] = b"\x48\xb8a secret";

/// Whether the program at `pc` can read [`SECRET`] in its copy.
fn shows_secret(rig: &mut Rig, pc: u64) -> bool {
    rig.vcpu.cpu.rip = pc;
    let (own, detour) = (rig.vcpu.cpu, detour(rig));
    rig.enter(detour);
    let mut bytes = vec![0; 8 * PAGE_SIZE as usize];
    (rig.vcpu.linear().read(linear(CODE), &mut bytes, Ring::User)).unwrap();
    rig.leave(own);
    bytes.windows(SECRET.len()).any(|bytes| bytes == SECRET)
}

#[test]
fn a_process_that_takes_over_a_copys_place_finds_nothing_of_it() {
    let mut rig = rig(Origin::File);
    rig.vcpu.poke(START, SECRET);
    assert!(shows_secret(&mut rig, START));
    for _ in 0..2 * SPACES {
        rig.vcpu.cpu.paging.cr3 = rig.vcpu.map(START + DATA, 0);
        rig.vcpu.map(START, PTE_USER);
        set_program(&rig, 1);
        assert!(!shows_secret(&mut rig, START));
    }
}

#[test]
fn the_copy_of_a_page_goes_with_its_mapping() {
    let (mut rig, second) = (rig(Origin::File), START + PAGE_SIZE);
    rig.vcpu.poke(second, SECRET);
    assert!(shows_secret(&mut rig, second) && shows_secret(&mut rig, START));
    rig.vcpu.map_to(second, 0, 0);
    assert!(!shows_secret(&mut rig, START));
}
