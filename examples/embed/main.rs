// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A complete embedding. Its guest samples its own cycles, and is saved and restored halfway.
//!
//! All that concerns the PMU is in this file. `machine` is the rest of a very small VMM.

mod machine;

use std::error::Error;

use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use kvm_ioctls::{Kvm, VcpuExit};
use vm_pmu::{Claim, Config, Host, Model, VmPmu};

fn main() -> Result<(), Box<dyn Error>> {
    let kvm = Kvm::new()?;
    let (vm, memory) = machine::create(&kvm)?;
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;

    // Once for the VM, before its first vCPU. This guest knows only Intel's registers.
    let mut config = Config::default();
    config.model = Some(Model::Spr);
    let vm_pmu = VmPmu::new(&Host::probe(&kvm)?, &vm, &cpuid, &config)?;
    vm_pmu.install_msr_filter(&vm)?;

    // Once for each vCPU.
    let mut vcpu = vm.create_vcpu(0)?;
    vm_pmu.patch_cpuid(&mut cpuid)?;
    vcpu.set_cpuid2(&cpuid)?;
    machine::point_at_guest(&vcpu)?;
    let mut pmu = vm_pmu.create_vcpu(&vcpu, &memory)?;

    // On the vCPU's thread.
    pmu.bind_thread()?;
    let mut restored = false;
    loop {
        pmu.before_run(&mut vcpu)?;
        let exit = vcpu.run();
        if pmu.handle_exit(&exit) == Claim::NotMine {
            match exit {
                Err(error) if error.errno() == libc::EINTR => {}
                Ok(VcpuExit::IoOut(_, &[count])) => {
                    println!("the guest took {count} interrupts");
                    return Ok(());
                }
                exit => return Err(format!("unexpected exit: {exit:?}").into()),
            }
        }

        // A snapshot holds this state beside KVM's own.
        if !restored && pmu.stats().pmis == 5 {
            let state = pmu.save(&mut vcpu)?;
            pmu = vm_pmu.create_vcpu(&vcpu, &memory)?;
            pmu.restore(&state)?;
            pmu.bind_thread()?;
            restored = true;
        }
    }
}
