// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the PMU claims to have, according to CPUID and to the kernel's driver.

use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::event::{self, Attr};
use crate::selftest::skip::claimed;

const PMUS: &str = "/sys/bus/event_source/devices";

/// Subleaf 0 of `leaf`, or zeros if the CPU lacks it.
pub fn cpuid(leaf: u32) -> CpuidResult {
    #[allow(unused_unsafe, reason = "the intrinsic is safe only in newer Rust")]
    // SAFETY: Every x86-64 CPU has CPUID, and any leaf may be read.
    let read = |leaf| unsafe { __cpuid_count(leaf, 0) };
    let mut result = read(leaf);
    if leaf > read(leaf & 0x8000_0000).eax {
        [result.eax, result.ebx, result.ecx, result.edx] = [0; 4];
    }
    result
}

pub fn is_intel() -> bool {
    cpuid(0).ebx.to_le_bytes() == *b"Genu"
}

pub fn general_counters() -> u32 {
    let (core_counters, amd) = (cpuid(0x8000_0001).ecx >> 23 & 1, cpuid(0x8000_0022));
    match (is_intel(), amd.eax & 1) {
        (true, _) => cpuid(0xa).eax >> 8 & 0xff,
        (false, 1) => amd.ebx & 0xf,
        (false, _) => 6 * core_counters,
    }
}

pub fn has_fixed_counter(number: u32) -> bool {
    let leaf = cpuid(0xa);
    is_intel() && (number < leaf.edx & 0x1f || leaf.ecx >> number & 1 != 0)
}

pub fn has_arch_lbr() -> bool {
    cpuid(7).edx >> 19 & 1 != 0
}

pub fn has_lbr_ext_v2() -> bool {
    cpuid(0x8000_0022).eax & 2 != 0
}

pub fn has_ibs() -> bool {
    cpuid(0x8000_0001).ecx >> 10 & 1 != 0
}

/// Whether the kernel has a driver for the PMU `name`.
pub fn has_driver(name: &str) -> bool {
    Path::new(PMUS).join(name).exists()
}

/// The content of a file in which the kernel describes its PMUs.
pub fn describe(path: &str) -> Option<String> {
    let text = fs::read_to_string(Path::new(PMUS).join(path)).ok()?;
    Some(text.trim().to_owned())
}

/// The number in such a file, or zero.
pub fn number(path: &str) -> u32 {
    describe(path).and_then(|n| n.parse().ok()).unwrap_or(0)
}

pub fn branch_depth() -> usize {
    number("cpu/caps/branches") as usize
}

pub fn has_pebs() -> bool {
    number("cpu/caps/max_precise") >= 2
}

/// The core event that the kernel calls `name`, in ring 3. If there is none, the case is skipped.
pub fn named_event(name: &str) -> Result<Attr> {
    let terms = describe(&format!("cpu/events/{name}"));
    claimed(terms.is_some(), name)?;
    let terms = terms.unwrap_or_default();
    encode(&terms, |term| describe(&format!("cpu/format/{term}")))
        .with_context(|| format!("cannot encode {terms}"))
}

/// Encodes terms such as `event=0xcd,ldlat=3`, whose formats read like `config1:0-15`.
fn encode(terms: &str, format: impl Fn(&str) -> Option<String>) -> Option<Attr> {
    let mut attr = event::raw(0);
    for term in terms.split(',') {
        let (name, value) = term.split_once('=')?;
        let value = match value.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok()?,
            None => value.parse().ok()?,
        };
        let format = format(name)?;
        let (field, bits) = format.split_once(':')?;
        let value = value << bits.split('-').next()?.parse::<u32>().ok()?;
        match field {
            "config" => attr.config |= value,
            "config1" => attr.config1 |= value,
            _ => return None,
        }
    }
    Some(attr)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_go_where_their_formats_say() {
        let format = |term: &str| match term {
            "event" => Some("config:0-7".into()),
            "umask" => Some("config:8-15".into()),
            "ldlat" => Some("config1:0-15".into()),
            _ => None,
        };
        let attr = encode("event=0xcd,umask=0x1,ldlat=30", format).unwrap();
        assert_eq!((attr.config, attr.config1), (0x1cd, 30));
        assert!(encode("event=0xcd,other=1", format).is_none());
    }
}
