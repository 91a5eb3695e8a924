// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One instruction set and one description of the caches, whatever the host.
//!
//! libc and many other libraries pick their routines by CPUID, and would otherwise execute other
//! instructions on each host. The guest gets x86-64-v3 with AES and CLMUL. Features for the kernel
//! alone stay the host's, as its speculation mitigations do.

use anyhow::Result;
use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use super::cpuid::{AMD_CACHES, AMD_FEATURES, AMD_SIZES, INTEL_CACHES, share_cache};

const CACHE_DESCRIPTORS: u32 = 0x2;
const STRUCTURED_FEATURES: u32 = 0x7;
const XSAVE: u32 = 0xd;
const EXTENDED: u32 = 0x8000_0000;
const AMD_L1: u32 = 0x8000_0005;
const AMD_L2_AND_L3: u32 = 0x8000_0006;

/// The highest basic and extended leaves. Those that the host lacks read zero.
const LAST_LEAF: u32 = 0x24;
const LAST_EXTENDED_LEAF: u32 = 0x8000_0028;

/// The x87, SSE and AVX state, and the bytes that XSAVE needs for them.
const XSAVE_COMPONENTS: u32 = 0b111;
const XSAVE_SIZE: u32 = 832;

const LINE: u32 = 64;
/// Each cache's type (data, code or both), level, ways and KiB.
const CACHES: [(u32, u32, u32, u32); 4] = [
    (1, 1, 8, 32),
    (2, 1, 8, 32),
    (3, 2, 16, 1024),
    (3, 3, 16, 32_768),
];

const fn bits<const N: usize>(numbers: [u32; N]) -> u32 {
    let (mut all, mut index) = (0, 0);
    while index < N {
        all |= 1 << numbers[index];
        index += 1;
    }
    all
}

/// Changes a vCPU's finished CPUID, in a guest with `cpus`.
pub fn impose(cpuid: &CpuId, cpus: u8) -> Result<CpuId> {
    let mut entries = cpuid.as_slice().to_vec();
    let caches = [
        CACHE_DESCRIPTORS,
        INTEL_CACHES,
        AMD_L1,
        AMD_L2_AND_L3,
        AMD_CACHES,
    ];
    entries.retain(|entry| !caches.contains(&entry.function));
    entries.iter_mut().for_each(limit_features);

    let [(.., l1_ways, l1), _, (.., l2), (.., l3)] = CACHES;
    let amd_l1 = l1 << 24 | l1_ways << 16 | 1 << 8 | LINE;
    // In these leaves, 8 stands for 16 ways.
    let [amd_l2, amd_l3] = [l2 << 16, (l3 / 512) << 18].map(|size| size | 8 << 12 | 1 << 8 | LINE);
    // The descriptor 0xff refers to leaf 4.
    entries.push(leaf(CACHE_DESCRIPTORS, None, [0xff01, 0, 0, 0]));
    entries.push(leaf(AMD_L1, None, [0, 0, amd_l1, amd_l1]));
    entries.push(leaf(AMD_L2_AND_L3, None, [0, 0, amd_l2, amd_l3]));
    for function in [INTEL_CACHES, AMD_CACHES] {
        for (index, (kind, level, ways, kib)) in (0..).zip(CACHES) {
            let (eax, sets) = (kind | level << 5 | 1 << 8, kib * 1024 / ways / LINE);
            let mut cache = leaf(
                function,
                Some(index),
                [eax, (ways - 1) << 22 | (LINE - 1), sets - 1, 0],
            );
            share_cache(&mut cache, cpus);
            entries.push(cache);
        }
    }
    Ok(CpuId::from_entries(&entries)?)
}

fn leaf(function: u32, index: Option<u32>, [eax, ebx, ecx, edx]: [u32; 4]) -> kvm_cpuid_entry2 {
    kvm_cpuid_entry2 {
        function,
        index: index.unwrap_or(0),
        flags: index.map_or(0, |_| KVM_CPUID_FLAG_SIGNIFCANT_INDEX),
        eax,
        ebx,
        ecx,
        edx,
        ..Default::default()
    }
}

fn limit_features(entry: &mut kvm_cpuid_entry2) {
    match (entry.function, entry.index) {
        (0, _) => entry.eax = entry.eax.max(LAST_LEAF),
        (EXTENDED, _) => entry.eax = entry.eax.max(LAST_EXTENDED_LEAF),
        (STRUCTURED_FEATURES, 0) => {
            entry.eax = 2;
            // BMI1, AVX2 and BMI2, and for the kernel FSGSBASE, TSC_ADJUST, SMEP, INVPCID and SMAP.
            entry.ebx &= bits([3, 5, 8]) | bits([0, 1, 7, 10, 20]);
            // UMIP and 5-level paging.
            entry.ecx &= bits([2, 16]);
            // Arch LBR, and the controls of speculation.
            entry.edx &= bits([19]) | bits([9, 10, 26, 27, 28, 29, 30, 31]);
        }
        (XSAVE, 0) => {
            (entry.eax, entry.ecx, entry.edx) = (entry.eax & XSAVE_COMPONENTS, XSAVE_SIZE, 0)
        }
        // Only XSAVEOPT.
        (XSAVE, 1) => (entry.eax, entry.ecx, entry.edx) = (entry.eax & 1, 0, 0),
        (STRUCTURED_FEATURES, 1) | (XSAVE, 3..) => {
            [entry.eax, entry.ebx, entry.ecx, entry.edx] = [0; 4]
        }
        (AMD_FEATURES, _) => {
            // SSE4a, misaligned SSE, XOP, FMA4, TBM and MWAITX; the extensions of MMX, and 3DNow.
            entry.ecx &= !bits([6, 7, 11, 16, 21, 29]);
            entry.edx &= !bits([22, 30, 31]);
        }
        // CLZERO and RDPRU.
        (AMD_SIZES, _) => entry.ebx &= !bits([0, 4]),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn imposed(leaves: &[(u32, u32, [u32; 4])]) -> Vec<kvm_cpuid_entry2> {
        let leaves = Vec::from_iter(
            leaves
                .iter()
                .map(|(f, index, values)| leaf(*f, Some(*index), *values)),
        );
        impose(&CpuId::from_entries(&leaves).unwrap(), 1)
            .unwrap()
            .as_slice()
            .to_vec()
    }

    #[test]
    fn hosts_with_other_vectors_and_caches_look_alike() {
        // AVX2, BMI1 and BMI2; then ERMS, AVX-512F and SHA as well.
        let (plain, rich) = (0x128, 0x2001_0328);
        let small = [
            (0, 0, [0x10, 0, 0, 0]),
            (7, 0, [0, plain, 0, 0]),
            (7, 1, [0; 4]),
            (0xd, 0, [7, 0, 832, 0]),
        ];
        let large = [
            (0, 0, [0x20, 0, 0, 0]),
            (4, 0, [0x121, 0x02c0_003f, 0x3f, 0]),
            (7, 0, [2, rich, 1 << 9, 1 << 4]),
            (7, 1, [1 << 4, 0, 0, 0]),
            (0xd, 0, [0xe7, 0, 2688, 0]),
        ];
        assert_eq!(imposed(&small), imposed(&large));
        assert_eq!(imposed(&large)[1].ebx, plain);
    }

    #[test]
    fn the_controls_of_speculation_stay() {
        assert_eq!(
            imposed(&[(7, 0, [0, 0, 0, 0xfc00_0400])])[0].edx,
            0xfc00_0400
        );
    }
}
