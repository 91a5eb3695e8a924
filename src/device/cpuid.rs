// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The CPUID leaves through which a guest finds its PMU.

use super::features::Feature;
use super::ibs;
use super::profile::Profile;
use super::registers::flag;
use crate::spec::amd::CORE_COUNTERS;
use crate::spec::caches;
use crate::spec::generation::COUNTER_WIDTH;
use crate::spec::identity::{Identity, Vendor};
use crate::spec::lbr::{LBR_DEPTHS, LbrFormat};

const VENDOR: u32 = 0;
const FEATURES: u32 = 1;
const CACHE_DESCRIPTORS: u32 = 2;
const CACHES: u32 = 4;
const STRUCTURED_FEATURES: u32 = 7;
const PERFMON: u32 = 0xa;
const XSAVE: u32 = 0xd;
const PROCESSOR_TRACE: u32 = 0x14;
const ARCH_LBR: u32 = 0x1c;
const PERFMON_EXTENDED: u32 = 0x23;
const EXTENDED: u32 = 0x8000_0000;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const AMD_L1: u32 = 0x8000_0005;
const AMD_L2_AND_L3: u32 = 0x8000_0006;
const EXTENDED_SIZES: u32 = 0x8000_0008;
const AMD_IBS: u32 = 0x8000_001b;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_PERFMON: u32 = 0x8000_0022;

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// Bits of one register of one leaf: function, index, register, mask.
type Bits = (u32, u32, usize, u32);

const DTES64: Bits = (FEATURES, 0, ECX, 1 << 2);
const VMX: Bits = (FEATURES, 0, ECX, 1 << 5);
const PDCM: Bits = (FEATURES, 0, ECX, 1 << 15);
const DS: Bits = (FEATURES, 0, EDX, 1 << 21);
const HAS_ARCH_LBR: Bits = (STRUCTURED_FEATURES, 0, EDX, 1 << 19);
const SVM: Bits = (EXTENDED_FEATURES, 0, ECX, 1 << 2);
const HAS_IBS: Bits = (EXTENDED_FEATURES, 0, ECX, 1 << 10);
const PERF_CTR_CORE: Bits = (EXTENDED_FEATURES, 0, ECX, 1 << 23);

/// The supervisor XSAVE components of Processor Trace, CET and the LBR.
const HIDDEN_COMPONENTS: u32 = 1 << 8 | 1 << 11 | 1 << 12 | 1 << 15;

/// Cleared for every guest, before its own PMU's bits are set.
const CLEARED: &[Bits] = &[
    DTES64,
    PDCM,
    DS,
    HAS_ARCH_LBR,
    HAS_IBS,
    PERF_CTR_CORE,
    // The CPL-qualified branch trace store.
    (FEATURES, 0, ECX, 1 << 4),
    // A hybrid processor, on which Linux would look for a second PMU.
    (STRUCTURED_FEATURES, 0, EDX, 1 << 15),
    // Processor Trace.
    (STRUCTURED_FEATURES, 0, EBX, 1 << 25),
    // Unwinding the #GP of RDPMC knows neither CET's shadow stack and branch tracking nor FRED.
    (STRUCTURED_FEATURES, 0, ECX, 1 << 7),
    (STRUCTURED_FEATURES, 0, EDX, 1 << 20),
    (STRUCTURED_FEATURES, 1, EAX, 1 << 17),
    // Leaf 0x23, which would override leaf 0xA.
    (STRUCTURED_FEATURES, 1, EAX, 1 << 8),
    (XSAVE, 1, ECX, HIDDEN_COMPONENTS),
    // AMD's data fabric and last-level cache counters.
    (EXTENDED_FEATURES, 0, ECX, 1 << 24 | 1 << 28),
    // AMD's branch sampling.
    (EXTENDED_SIZES, 0, EBX, 1 << 31),
];

/// Zeroed for every guest, before its own PMU's leaves are filled.
const ZEROED: &[u32] = &[
    PERFMON,
    PROCESSOR_TRACE,
    ARCH_LBR,
    PERFMON_EXTENDED,
    AMD_IBS,
    AMD_PERFMON,
];

/// What CPUID returns for one function and index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CpuidLeaf {
    pub(crate) function: u32,
    pub(crate) index: u32,
    /// Whether `index` matters.
    pub(crate) indexed: bool,
    pub(crate) eax: u32,
    pub(crate) ebx: u32,
    pub(crate) ecx: u32,
    pub(crate) edx: u32,
}

impl CpuidLeaf {
    fn is(&self, function: u32, index: u32) -> bool {
        self.function == function && self.index == index
    }

    fn register(&mut self, number: usize) -> &mut u32 {
        match number {
            EAX => &mut self.eax,
            EBX => &mut self.ebx,
            ECX => &mut self.ecx,
            _ => &mut self.edx,
        }
    }

    fn fill(&mut self, values: [u32; 4]) {
        [self.eax, self.ebx, self.ecx, self.edx] = values;
    }
}

/// The CPU that `leaves` describe, if Intel or AMD made it.
pub(crate) fn identity_of(leaves: &[CpuidLeaf]) -> Option<Identity> {
    let find = |function| leaves.iter().find(|leaf| leaf.is(function, 0));
    let name = find(VENDOR)?;
    let vendor = [Vendor::Intel, Vendor::Amd]
        .into_iter()
        .find(|vendor| vendor.signature() == [name.ebx, name.ecx, name.edx])?;
    Some(Identity::from_signature(vendor, find(FEATURES)?.eax))
}

struct Leaves<'a>(&'a mut Vec<CpuidLeaf>);

impl Leaves<'_> {
    fn position(&self, function: u32, index: u32) -> Option<usize> {
        self.0.iter().position(|leaf| leaf.is(function, index))
    }

    /// The leaf, which is added if it is missing, and brought within the maximum of its range.
    fn entry(&mut self, function: u32, index: u32) -> &mut CpuidLeaf {
        let first = function & EXTENDED;
        if function != first {
            let maximum = &mut self.entry(first, 0).eax;
            *maximum = function.max(*maximum);
        }
        let position = self.position(function, index).unwrap_or_else(|| {
            self.0.push(CpuidLeaf {
                function,
                index,
                indexed: matches!(function, CACHES | STRUCTURED_FEATURES),
                ..CpuidLeaf::default()
            });
            self.0.len() - 1
        });
        &mut self.0[position]
    }

    fn set(&mut self, (function, index, register, mask): Bits) {
        *self.entry(function, index).register(register) |= mask;
    }

    fn clear(&mut self, (function, index, register, mask): Bits) {
        if let Some(position) = self.position(function, index) {
            *self.0[position].register(register) &= !mask;
        }
    }

    fn hide_host_pmu(&mut self) {
        CLEARED.iter().for_each(|&bits| self.clear(bits));
        for leaf in self.0.iter_mut() {
            let component = 1u32.checked_shl(leaf.index).unwrap_or(0);
            if ZEROED.contains(&leaf.function)
                || leaf.function == XSAVE && component & HIDDEN_COMPONENTS != 0
            {
                leaf.fill([0; 4]);
            }
        }
    }

    fn impose(&mut self, identity: Identity) {
        let former = identity_of(self.0).map(|former| former.vendor);
        let name = identity.vendor.signature();
        // AMD repeats the vendor and the signature in the extended range.
        let (extended_name, extended_signature, foreign) = match identity.vendor {
            Vendor::Intel => ([0; 3], 0, SVM),
            Vendor::Amd => (name, identity.signature(), VMX),
        };
        for (function, name) in [(VENDOR, name), (EXTENDED, extended_name)] {
            let leaf = self.entry(function, 0);
            [leaf.ebx, leaf.ecx, leaf.edx] = name;
        }
        self.entry(FEATURES, 0).eax = identity.signature();
        self.entry(EXTENDED_FEATURES, 0).eax = extended_signature;
        self.clear(foreign);
        if (former, identity.vendor) == (Some(Vendor::Amd), Vendor::Intel) {
            self.describe_caches_as_intel();
        }
    }

    /// Linux looks for an Intel CPU's caches in leaf 4, which has the layout of AMD's leaf.
    fn describe_caches_as_intel(&mut self) {
        // glibc reads leaf 4 only if descriptor 0xFF sends it there, and else finds no line size.
        self.entry(CACHE_DESCRIPTORS, 0).fill([0xff01, 0, 0, 0]);
        let all = |function| self.0.iter().filter(move |leaf| leaf.function == function);
        let older = |function| {
            all(function)
                .next()
                .map_or([0; 2], |leaf| [leaf.ecx, leaf.edx])
        };
        let listed = all(AMD_CACHES).filter(|leaf| leaf.eax != 0);
        let mut caches: Vec<_> = listed
            .map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
            .collect();
        if caches.is_empty() {
            caches.extend(caches::deterministic(older(AMD_L1), older(AMD_L2_AND_L3)));
        }
        for (index, registers) in (0..).zip(caches.into_iter().chain([[0; 4]])) {
            let leaf = self.entry(CACHES, index);
            leaf.indexed = true;
            leaf.fill(registers);
        }
    }
}

impl Profile {
    /// Makes `leaves` describe this PMU and no other. The vendor, family, model and stepping change
    /// only with `impose_identity`.
    pub(crate) fn patch_cpuid(&self, leaves: &mut Vec<CpuidLeaf>, impose_identity: bool) {
        let mut leaves = Leaves(leaves);
        if impose_identity {
            leaves.impose(self.identity());
        }
        leaves.hide_host_pmu();
        match self.vendor() {
            Vendor::Intel => self.describe_intel(&mut leaves),
            Vendor::Amd => self.describe_amd(&mut leaves),
        }
    }

    fn describe_amd(&self, leaves: &mut Leaves) {
        const PERFMON_V2: u32 = 1 << 0;
        const LBR_AND_FREEZE: u32 = 0b110;

        let has_v2 = self.generation.version >= 2;
        if has_v2 || self.general_counters() == CORE_COUNTERS {
            leaves.set(PERF_CTR_CORE);
        }
        if has_v2 {
            let depth = u32::from(self.lbr().map_or(0, LbrFormat::depth));
            let leaf = leaves.entry(AMD_PERFMON, 0);
            leaf.eax = PERFMON_V2 | flag(depth != 0, LBR_AND_FREEZE);
            leaf.ebx = depth << 4 | u32::from(self.general_counters());
        }
        if let Some(format) = self.ibs() {
            leaves.set(HAS_IBS);
            leaves.entry(AMD_IBS, 0).eax = ibs::capabilities(format);
        }
    }

    fn describe_intel(&self, leaves: &mut Leaves) {
        leaves.set(PDCM);
        leaves.entry(PERFMON, 0).fill(self.perfmon_leaf());
        if self.pebs().is_some() {
            leaves.set(DS);
            leaves.set(DTES64);
        }
        if self.lbr() == Some(LbrFormat::Architectural) {
            leaves.set(HAS_ARCH_LBR);
            leaves.entry(ARCH_LBR, 0).fill(self.arch_lbr_leaf());
        }
    }

    fn perfmon_leaf(&self) -> [u32; 4] {
        // The architectural events after core cycles, which are never hidden.
        const EVENTS: [Feature; 7] = [
            Feature::Instructions,
            Feature::RefCycles,
            Feature::CacheReferences,
            Feature::CacheMisses,
            Feature::Branches,
            Feature::BranchMisses,
            Feature::Topdown,
        ];
        const ANY_THREAD_DEPRECATED: u32 = 1 << 15;

        let listed = if self.generation.fixed_counters > 3 {
            8
        } else {
            7
        };
        let absent = (1..listed)
            .zip(EVENTS)
            .map(|(bit, event)| flag(!self.has(event), 1 << bit))
            .sum();
        let version = u32::from(self.generation.version);
        let general = u32::from(self.general_counters());
        let fixed = u32::from(self.fixed_counters());
        [
            listed << 24 | COUNTER_WIDTH << 16 | general << 8 | version,
            absent,
            flag(version >= 5, (1 << fixed) - 1),
            flag(version >= 5, ANY_THREAD_DEPRECATED) | COUNTER_WIDTH << 5 | fixed,
        ]
    }

    fn arch_lbr_leaf(&self) -> [u32; 4] {
        const LINEAR_ADDRESSES: u32 = 1 << 31;
        const RING_AND_TYPE_FILTERS: u32 = 0b11;
        const TYPE_FIELD: u32 = 1 << 2;

        let depths: u32 = LBR_DEPTHS.iter().map(|depth| 1 << (depth / 8 - 1)).sum();
        let offer = |feature, bits| flag(self.has(feature), bits);
        [
            LINEAR_ADDRESSES | depths,
            RING_AND_TYPE_FILTERS | offer(Feature::LbrCallStack, 1 << 2),
            offer(Feature::LbrMispredict, 1 << 0)
                | offer(Feature::LbrCycles, 1 << 1)
                | TYPE_FIELD
                | offer(
                    Feature::LbrCounters,
                    (self.general_bits() as u32 & 0xf) << 16,
                ),
            0,
        ]
    }
}
