// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Converts between KVM's CPUID entries and the device's leaves.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use super::error::Error;
use crate::device::CpuidLeaf;

pub(super) fn cpuid_of(leaves: &[CpuidLeaf]) -> Result<CpuId, Error> {
    let entry = |leaf: &CpuidLeaf| kvm_cpuid_entry2 {
        function: leaf.function,
        index: leaf.index,
        flags: if leaf.indexed {
            KVM_CPUID_FLAG_SIGNIFCANT_INDEX
        } else {
            0
        },
        eax: leaf.eax,
        ebx: leaf.ebx,
        ecx: leaf.ecx,
        edx: leaf.edx,
        ..kvm_cpuid_entry2::default()
    };
    let entries: Vec<_> = leaves.iter().map(entry).collect();
    CpuId::from_entries(&entries).map_err(|_| Error::Cpuid("has too many leaves"))
}

pub(super) fn leaves_of(cpuid: &CpuId) -> Vec<CpuidLeaf> {
    let leaf = |entry: &kvm_cpuid_entry2| CpuidLeaf {
        function: entry.function,
        index: entry.index,
        indexed: entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX != 0,
        eax: entry.eax,
        ebx: entry.ebx,
        ecx: entry.ecx,
        edx: entry.edx,
    };
    cpuid.as_slice().iter().map(leaf).collect()
}
