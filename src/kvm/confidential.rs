// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Recognises a VM that hides its registers or its memory from the VMM.

use kvm_bindings::{
    KVM_CAP_MEMORY_ATTRIBUTES, KVM_MEMORY_ATTRIBUTE_PRIVATE, kvm_sev_cmd,
    sev_cmd_id_KVM_SEV_GUEST_STATUS,
};
use kvm_ioctls::{Cap, VmFd};

use super::error::Error;

/// KVM has no call that returns a VM's type, but each confidential type leaves a trace.
pub(super) fn refuse(vm: &VmFd) -> Result<(), Error> {
    // SEV-ES, SEV-SNP and TDX.
    let hides_registers = !vm.check_extension(Cap::SyncRegs);
    // SEV-SNP, TDX and KVM's software-protected type.
    let attributes = vm.check_extension_raw(KVM_CAP_MEMORY_ATTRIBUTES.into());
    let hides_memory = attributes.max(0).cast_unsigned() & KVM_MEMORY_ATTRIBUTE_PRIVATE != 0;
    // Every kind of SEV, once initialised. The query has no buffer, so it fails for those too.
    let status = vm.encrypt_op_sev(&mut kvm_sev_cmd {
        id: sev_cmd_id_KVM_SEV_GUEST_STATUS,
        ..kvm_sev_cmd::default()
    });
    let is_plain = status.is_err_and(|error| error.errno() == libc::ENOTTY);
    if hides_registers || hides_memory || !is_plain {
        return Err(Error::Confidential);
    }
    Ok(())
}
