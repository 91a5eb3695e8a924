// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hostile page tables.

use crate::guest::{Access, Vcpu};
use crate::sample::Ring;
use crate::spec::x86::PAGE_SIZE;
use crate::testing::input::Input;
use crate::testing::spy::{Spy, reference};
use crate::testing::vcpu::FakeVcpu;

/// The bytes from `address` on, up to the first that `access` cannot reach.
fn reachable(vcpu: &FakeVcpu, address: u64, len: usize, access: Access, ring: Ring) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let at = address.wrapping_add(bytes.len() as u64);
        let mut part = vec![0; (len - bytes.len()).min((PAGE_SIZE - at % PAGE_SIZE) as usize)];
        match reference(vcpu, at, access, ring) {
            Some(physical) if vcpu.physical().read(physical, &mut part).is_ok() => {}
            _ => break,
        }
        bytes.extend(part);
    }
    bytes
}

/// The slots of a table that addresses mostly go through, so that walks get somewhere.
const SLOTS: [u64; 4] = [0, 511, 1, 256];

fn near_a_page_end(input: &mut Input) -> u64 {
    if input.one_in(8) {
        return input.number();
    }
    let page = (0..5).fold(0, |page, _| page << 9 | input.choose(&SLOTS));
    let unused = input.choose(&[16, 7]);
    let address = (page << 12 | (PAGE_SIZE - 1 - input.below(64))) << unused;
    (address.cast_signed() >> unused).cast_unsigned()
}

/// Walks page tables that point anywhere, themselves included. Returns the successful walks.
pub fn paging(data: &[u8]) -> u64 {
    let (mut input, mut vcpu) = (Input(data), FakeVcpu::new());
    let table = |input: &mut Input| PAGE_SIZE * (1 + input.below(4));
    for slot in (1..=4).flat_map(|table| SLOTS.map(|slot| table * PAGE_SIZE + slot * 8)) {
        let entry = table(&mut input) | 7;
        vcpu.physical().write(slot, &entry.to_le_bytes()).unwrap();
    }
    let mut translated = 0;
    while !input.is_empty() {
        match input.below(8) {
            0 => {
                let slot = table(&mut input) + input.choose(&SLOTS) * 8;
                let entry = (table(&mut input) | input.choose(&[7, 7, 0x87])) ^ input.number();
                vcpu.physical().write(slot, &entry.to_le_bytes()).unwrap();
            }
            1 => {
                let paging = &mut vcpu.cpu.paging;
                (paging.cr0, paging.cr4) = (input.number(), input.number());
                paging.efer = !input.number();
                paging.cr3 = table(&mut input) ^ input.maybe(Input::number).unwrap_or(0);
            }
            _ => translated += u64::from(check_access(&vcpu, &mut input)),
        }
    }
    translated
}

fn check_access(vcpu: &FakeVcpu, input: &mut Input) -> bool {
    let address = near_a_page_end(input);
    let access = input.choose(&[Access::Read, Access::Execute, Access::Write]);
    let ring = input.choose(&[Ring::Kernel, Ring::User]);
    let len = input.below(80) as usize + input.choose(&[0, 0, 0, 2 * PAGE_SIZE as usize]);
    let allowed = (access == Access::Write).then_some((address, len as u64));
    let spy = Spy::new(vcpu, Vec::from_iter(allowed));
    let linear = spy.linear();

    let physical = linear.translate(address, access, ring).ok();
    assert_eq!(physical, reference(vcpu, address, access, ring));
    assert!(spy.reads.get() <= 5);

    let mut bytes = vec![input.byte(); len];
    let expected = |ring| reachable(vcpu, address, len, access, ring);
    match access {
        Access::Read => assert_eq!(
            linear.read(address, &mut bytes, ring).ok().map(|()| bytes),
            Some(expected(ring)).filter(|bytes| bytes.len() == len)
        ),
        Access::Execute => {
            let fetched = linear.fetch(address, &mut bytes, ring);
            assert_eq!(bytes[..fetched], expected(ring));
        }
        Access::Write => {
            let writable = expected(Ring::Kernel).len() == len;
            let written = linear.write(address, &bytes).is_ok();
            // A write that lands in its own page tables may stop halfway.
            assert_eq!(written || spy.writes.get() > 0, writable);
        }
    }
    physical.is_some()
}
