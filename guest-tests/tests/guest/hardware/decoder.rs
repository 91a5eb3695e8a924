// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A VMM whose other parts take AVX out of the decoder, as Cloud Hypervisor's `mshv` does.

use std::fs;
use std::process::Command;

use vm_pmu_guest_tests::{repository, scratch, stdout_of};

const MAIN: &str = r#"
    fn main() {
        println!("{:?}", vm_pmu::Config::default().check().map_err(|error| error.to_string()));
    }
"#;

#[test]
#[ignore = "long"]
fn a_build_that_cannot_decode_avx_refuses_to_start() {
    let dir = scratch("decoder");
    let manifest = format!(
        r#"
        package = {{ name = "vmm", edition = "2024" }}
        bin = [{{ name = "vmm", path = "main.rs" }}]
        profile.dev.debug = false
        workspace = {{}}
        [dependencies]
        iced-x86 = {{ version = "1", default-features = false, features = ["no_vex", "no_evex"] }}
        vm-pmu = {{ path = {:?} }}
        "#,
        repository()
    );
    fs::write(dir.join("Cargo.toml"), manifest).unwrap();
    fs::write(dir.join("main.rs"), MAIN).unwrap();
    fs::copy(repository().join("Cargo.lock"), dir.join("Cargo.lock")).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    let said = stdout_of(cargo.current_dir(&dir).args(["run", "--offline"]));
    assert!(
        said.starts_with("Err(\"this build cannot decode AVX"),
        "{said}"
    );
    assert!(said.contains("default-features = false"), "{said}");
}
