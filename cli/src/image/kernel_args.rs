// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Kernel command lines.

/// For every machine: a serial console, a reset on panic, and no probing for absent devices.
const COMMON: &str = "console=ttyS0 earlyprintk=ttyS0 panic=-1 reboot=k 8250.nr_uarts=1 \
    i8042.noaux i8042.nokbd cryptomgr.notests no_timer_check";

/// For kernels on an emulated CPU, which is slow, and stalls whenever the real host is busy.
///
/// QEMU runs SYSENTER where an AMD processor would let KVM emulate it, and so with half of its target
/// address. Without their vDSO, 32-bit programs do not use it.
///
/// The last two shorten the boot. With one CPU, Linux would patch out each of its LOCK prefixes, and
/// flush QEMU's TLB for each. The jitter generator, which only FIPS mode needs, would time the CPU.
const EMULATED: &str = "tsc=reliable nosoftlockup init_on_alloc=0 audit=0 \
    rcupdate.rcu_cpu_stall_suppress=1 vdso32=0 noreplace-smp initcall_blacklist=jent_mod_init";

/// `mitigations=off` overrides `pti=on`, so these stand in for it when both are wanted.
const MITIGATIONS_OFF_BUT_PTI: &str = "nospectre_v1 nospectre_v2 spectre_bhi=off retbleed=off \
    spec_store_bypass_disable=off spec_rstack_overflow=off mds=off tsx_async_abort=off \
    mmio_stale_data=off";

/// Builds a command line that ends with `append`, whose words therefore win.
pub fn build(emulated: bool, verbose: bool, append: &[String]) -> String {
    // First, or the early console would print the lines before it.
    let mut parts = Vec::from_iter((!verbose).then_some("quiet"));
    parts.push(COMMON);
    if emulated {
        let mut words = append.iter().flat_map(|text| text.split_whitespace());
        let mitigations = if words.any(|word| word == "pti=on") {
            MITIGATIONS_OFF_BUT_PTI
        } else {
            "mitigations=off"
        };
        parts.extend([EMULATED, mitigations]);
    }
    parts.extend(append.iter().map(String::as_str));
    parts.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mitigations_go_off_only_under_emulation() {
        assert!(build(true, false, &[]).contains("mitigations=off"));
        assert!(!build(false, false, &[]).contains("mitigations"));
    }

    #[test]
    fn pti_is_not_overridden() {
        let line = build(true, false, &["a=1 pti=on".into(), "b".into()]);
        assert!(!line.contains("mitigations=off"));
        assert!(line.ends_with(" a=1 pti=on b"));
    }

    #[test]
    fn quiet_precedes_the_early_console() {
        assert!(build(false, false, &[]).starts_with("quiet "));
        assert!(!build(false, true, &[]).contains("quiet"));
    }
}
