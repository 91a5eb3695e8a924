// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! PAPI's presets, on the loop in `presets.c`.

use vm_pmu_guest_tests::workload_source;

use super::{Folder, TRIXIE, documented};

const ROUNDS: u64 = 10_000;
/// The presets that `exact` measures, and their events in one round.
const KNOWN: [(&str, u64); 11] = [
    ("PAPI_TOT_INS", 12),
    ("PAPI_TOT_CYC", 12),
    ("PAPI_REF_CYC", 12),
    ("PAPI_LD_INS", 4),
    ("PAPI_SR_INS", 2),
    ("PAPI_LST_INS", 6),
    ("PAPI_BR_INS", 6),
    ("PAPI_BR_UCN", 3),
    ("PAPI_BR_CN", 3),
    ("PAPI_BR_TKN", 1),
    ("PAPI_BR_NTK", 2),
];

/// Runs `commands` on `presets.c`, for the presets that are `known`.
fn assert_counts(folder: &Folder, step: &str, commands: &str, known: &[(&str, u64)]) {
    folder.add(&workload_source("presets"));
    let presets = Vec::from_iter(known.iter().map(|(preset, _)| *preset)).join(" ");
    let output = folder.run(step, &format!("export INPUT='{presets}'\n{commands}"));
    let text = output.success().stdout_text();

    for &(preset, events) in known {
        let lines = text
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()));
        let lines = Vec::from_iter(lines.filter(|words| words.first() == Some(&preset)));
        let [_listed, counted] = &lines[..] else {
            panic!("{preset} is not both listed and counted: {text}");
        };
        let numbers = counted[1..].iter().map(|word| word.parse().unwrap());
        let [by_rdpmc, its_reads, by_read, reads]: [u64; 4] =
            Vec::from_iter(numbers).try_into().unwrap();
        assert_eq!([by_rdpmc, by_read], [events * ROUNDS; 2], "{preset}");
        assert!(its_reads == 0 && reads != 0, "{counted:?}");
    }
}

#[test]
fn presets_give_the_known_counts_by_rdpmc_and_by_read() {
    let [commands] = documented("PAPI");
    assert_counts(&Folder::new("papi"), "icx", &commands, &KNOWN);
}

#[test]
#[ignore = "long"]
fn so_they_do_on_the_models_that_papi_7_1_adds() {
    let (folder, [commands]) = (Folder::with_trixie("papi-7.1"), documented("PAPI"));
    let usr = TRIXIE.join("root/usr").display().to_string();
    let lib = format!("{usr}/lib/x86_64-linux-gnu");
    let flags = format!(
        "-I{usr}/include -I{usr}/include/x86_64-linux-gnu {lib}/libpapi.so \
         -Wl,--allow-shlib-undefined,--disable-new-dtags,-rpath,{lib},-I{lib}/ld-linux-x86-64.so.2"
    );
    let commands = commands.replace("-lpapi", &flags);
    let on_amd = |(preset, _): &(&str, u64)| preset.contains("_BR_") || preset.contains("_TOT_");
    for (model, known) in [
        ("spr", KNOWN.to_vec()),
        ("zen4", KNOWN.into_iter().filter(on_amd).collect()),
    ] {
        assert_counts(&folder, model, &commands.replace("icx", model), &known);
    }
}
