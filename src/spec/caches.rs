// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! CPUID's descriptions of caches (AMD APM, volume 3, appendix E; Intel SDM, volume 2A).

/// The ways that each code in leaf 0x80000006 stands for. Zero where it names no number.
const WAYS: [u32; 16] = [0, 1, 2, 3, 4, 6, 8, 0, 16, 0, 32, 48, 64, 96, 128, 0];

const DATA: u32 = 1;
const INSTRUCTION: u32 = 2;
const UNIFIED: u32 = 3;

/// The subleaves of leaf 4 for the caches in ECX and EDX of leaves 0x80000005 and 0x80000006.
pub(crate) fn deterministic(
    [data, code]: [u32; 2],
    [second, third]: [u32; 2],
) -> impl Iterator<Item = [u32; 4]> {
    let coded_ways = |register: u32| WAYS[(register >> 12 & 0xf) as usize];
    let caches = [
        (DATA, 1, data >> 24, data >> 16 & 0xff, data & 0xff),
        (INSTRUCTION, 1, code >> 24, code >> 16 & 0xff, code & 0xff),
        (UNIFIED, 2, second >> 16, coded_ways(second), second & 0xff),
        (
            UNIFIED,
            3,
            (third >> 18) * 512,
            coded_ways(third),
            third & 0xff,
        ),
    ];
    caches
        .into_iter()
        .filter_map(|(kind, level, kib, ways, line)| {
            let sets = (u64::from(kib) * 1024).checked_div(u64::from(ways * line))?;
            let last_set = u32::try_from(sets.checked_sub(1)?).ok()?;
            Some([
                kind | level << 5 | 1 << 8,
                (ways - 1) << 22 | (line - 1),
                last_set,
                0,
            ])
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qemus_caches_keep_their_sizes() {
        // 64 KiB twice, 512 KiB and 16 MiB, with lines of 64 bytes.
        let caches = deterministic([0x4002_0140; 2], [0x0200_8140, 0x0080_8140]);
        let size = |[_, ebx, ecx, _]: [u32; 4]| ((ebx >> 22) + 1) * ((ebx & 0xfff) + 1) * (ecx + 1);
        assert_eq!(
            Vec::from_iter(caches.map(size)),
            [64 << 10, 64 << 10, 512 << 10, 16 << 20]
        );
        assert_eq!(deterministic([0; 2], [0; 2]).count(), 0);
    }
}
