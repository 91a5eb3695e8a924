// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A vCPU's CPUID: what KVM supports, in one package of single-threaded cores.
//!
//! The PMU may change the vendor afterwards, so the topology is given in both Intel's and AMD's
//! leaves, and no feature remains whose use depends on the vendor.

use anyhow::Result;
use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

const FEATURES: u32 = 0x1;
const FEATURES_ECX_VMX: u32 = 1 << 5;
const FEATURES_ECX_X2APIC: u32 = 1 << 21;
const FEATURES_ECX_TSC_DEADLINE: u32 = 1 << 24;
const FEATURES_ECX_HYPERVISOR: u32 = 1 << 31;
const FEATURES_EDX_HTT: u32 = 1 << 28;
pub const INTEL_CACHES: u32 = 0x4;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const KVM_FEATURES: u32 = 0x4000_0001;
pub const AMD_FEATURES: u32 = 0x8000_0001;
const AMD_FEATURES_ECX_SVM: u32 = 1 << 2;
pub const AMD_SIZES: u32 = 0x8000_0008;
pub const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

/// No I/O delay (bit 1) and paravirtual EOI (6). Most other features make hypercalls, for which
/// Linux picks the instruction by vendor and faults on the wrong one. With kvmclock, Linux ignores
/// the time in PEBS records, and may date a task's samples after its exit.
const KVM_FEATURES_KEPT: u32 = 1 << 1 | 1 << 6;

/// The CPUID of vCPU `index` of `cpus`, whose APIC ID is its index.
pub fn for_vcpu(supported: &CpuId, index: u8, cpus: u8) -> Result<CpuId> {
    let (id, count) = (u32::from(index), u32::from(cpus));
    let id_space = count.next_power_of_two();
    let id_bits = id_space.ilog2();

    let mut entries = supported.as_slice().to_vec();
    entries.retain(|entry| !matches!(entry.function, TOPOLOGY | TOPOLOGY_V2));
    for entry in &mut entries {
        match entry.function {
            FEATURES => {
                entry.ebx = id << 24 | id_space << 16 | entry.ebx & 0xffff;
                entry.ecx &= !FEATURES_ECX_VMX;
                entry.ecx |=
                    FEATURES_ECX_X2APIC | FEATURES_ECX_TSC_DEADLINE | FEATURES_ECX_HYPERVISOR;
                entry.edx |= FEATURES_EDX_HTT;
            }
            // A cache of type 0 ends the list.
            INTEL_CACHES | AMD_CACHES if entry.eax & 0x1f != 0 => share_cache(entry, cpus),
            KVM_FEATURES => (entry.eax, entry.edx) = (entry.eax & KVM_FEATURES_KEPT, 0),
            AMD_FEATURES => entry.ecx &= !AMD_FEATURES_ECX_SVM,
            AMD_SIZES => entry.ecx = id_bits << 12 | (count - 1),
            _ => {}
        }
    }
    entries.retain(|entry| entry.function != AMD_TOPOLOGY);
    entries.push(kvm_cpuid_entry2 {
        function: AMD_TOPOLOGY,
        eax: id,
        ebx: id,
        ..Default::default()
    });

    // Each level has a type, a shift to the next level's ID, and a count of logical processors.
    let levels = [(1, 0, 1), (2, id_bits, count), (0, 0, 0)];
    for function in [TOPOLOGY, TOPOLOGY_V2] {
        for (index, (kind, shift, count)) in (0..).zip(levels) {
            entries.push(kvm_cpuid_entry2 {
                function,
                index,
                flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                eax: shift,
                ebx: count,
                ecx: kind << 8 | index,
                edx: id,
                ..Default::default()
            });
        }
    }
    Ok(CpuId::from_entries(&entries)?)
}

/// Says in a cache's leaf that `cpus` share it, if it is of the third level.
pub fn share_cache(entry: &mut kvm_cpuid_entry2, cpus: u8) {
    let id_space = u32::from(cpus).next_power_of_two();
    let sharers = if entry.eax >> 5 & 7 >= 3 { id_space } else { 1 };
    entry.eax = (sharers - 1) << 14 | entry.eax & 0x3fff;
    if entry.function == INTEL_CACHES {
        entry.eax |= (id_space - 1) << 26;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Leaf `function`, subleaf `index` of vCPU 2 of 3, on a host whose every feature bit is set.
    fn leaf(function: u32, index: u32) -> kvm_cpuid_entry2 {
        let host = |(function, index, eax)| kvm_cpuid_entry2 {
            function,
            index,
            eax,
            ebx: !0,
            ecx: !0,
            edx: !0,
            ..Default::default()
        };
        let supported = [
            (FEATURES, 0, 0),
            (INTEL_CACHES, 0, 0xfc00_4121),
            (INTEL_CACHES, 1, 0xfc1f_c163),
            (INTEL_CACHES, 2, 0),
            (TOPOLOGY, 0, 0),
            (KVM_FEATURES, 0, !0),
            (AMD_FEATURES, 0, 0),
            (AMD_SIZES, 0, 0),
            (AMD_TOPOLOGY, 0, 0),
        ];
        let cpuid = for_vcpu(&CpuId::from_entries(&supported.map(host)).unwrap(), 2, 3).unwrap();
        let mut entries = cpuid.as_slice().to_vec();
        entries.retain(|entry| (entry.function, entry.index) == (function, index));
        assert_eq!(entries.len(), 1);
        entries[0]
    }

    #[test]
    fn both_vendors_leaves_give_one_package() {
        assert_eq!(leaf(FEATURES, 0).ebx >> 16, 0x0204);
        for function in [TOPOLOGY, TOPOLOGY_V2] {
            let levels = [0, 1, 2]
                .map(|i| leaf(function, i))
                .map(|l| [l.eax, l.ebx, l.ecx, l.edx]);
            assert_eq!(levels, [[0, 1, 0x100, 2], [2, 3, 0x201, 2], [0, 0, 2, 2]]);
        }
        let caches = [0, 1, 2].map(|index| leaf(INTEL_CACHES, index).eax);
        assert_eq!(caches, [0x0c00_0121, 0x0c00_c163, 0]);
        assert_eq!(leaf(AMD_SIZES, 0).ecx, 0x2002);
        let amd = leaf(AMD_TOPOLOGY, 0);
        assert_eq!([amd.eax, amd.ebx, amd.ecx], [2, 2, 0]);
    }

    #[test]
    fn features_that_depend_on_the_vendor_are_hidden() {
        assert_eq!(leaf(FEATURES, 0).ecx, !FEATURES_ECX_VMX);
        assert_eq!(leaf(AMD_FEATURES, 0).ecx, !AMD_FEATURES_ECX_SVM);
        // Unhalt, send IPI and yield.
        assert_eq!(leaf(KVM_FEATURES, 0).eax & (1 << 7 | 1 << 11 | 1 << 13), 0);
    }
}
