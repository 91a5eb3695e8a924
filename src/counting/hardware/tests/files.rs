// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the kernel shows in sysfs.

use std::fs;

use vmm_sys_util::tempdir::TempDir;

use super::*;

#[test]
fn sysfs_names_the_processor_and_its_core_pmus() {
    let folder = TempDir::new().unwrap();
    let sys = folder.as_path();
    let write = |name: &str, text: &str| {
        fs::create_dir_all(sys.join(name).parent().unwrap()).unwrap();
        fs::write(sys.join(name), text).unwrap();
    };
    let identity = |sys| Machine::find(sys).map(|m| (m.identity.family, m.identity.model, m.pmus));
    let jailed = identity(sys).map(|found| (found.0, found.1));
    assert_eq!(
        jailed,
        identity("/sys".as_ref()).map(|found| (found.0, found.1))
    );
    assert!(!Machine::lacks_pmu(sys));
    assert!(Machine::hides_cores(sys, true) && !Machine::hides_cores(sys, false));

    let alias = "cpu:type:x86,ven0000fam0006mod00B7:feature:,0000,0001\n";
    write("devices/system/cpu/modalias", alias);
    write("bus/event_source/devices/software/type", "1\n");
    assert!(Machine::lacks_pmu(sys));
    write("bus/event_source/devices/cpu_core/type", "4\n");
    write("bus/event_source/devices/cpu_atom/type", "10\n");
    assert!(!Machine::lacks_pmu(sys));
    assert!(!Machine::hides_cores(sys, true));
    assert_eq!(identity(sys), Some((6, 0xb7, vec![4, 10])));
}
