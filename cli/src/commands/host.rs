// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The choice between this machine's KVM and the emulated host.

use crate::host::{is_emulated, open_kvm};

/// Where the VMM runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Host {
    /// This machine's /dev/kvm
    Kvm,
    /// Stock KVM inside QEMU's emulator
    Emulated,
}

impl Host {
    /// Whether a guest's CPU is emulated, which it also is on the emulated host's own KVM.
    pub fn is_emulated(self) -> bool {
        self == Self::Emulated || is_emulated()
    }
}

#[derive(Debug, clap::Args)]
pub struct HostArgs {
    /// Where the VMM runs [default: kvm if the CPU has VMX or SVM and /dev/kvm opens]
    #[arg(long, env = "VM_PMU_HOST")]
    host: Option<Host>,
}

impl HostArgs {
    /// The host that was asked for, or else the best one that works.
    pub fn choose(&self) -> Host {
        self.host.unwrap_or_else(|| match open_kvm() {
            Ok(_) => Host::Kvm,
            Err(error) => {
                log::info!("using the emulated host: {error:#}");
                Host::Emulated
            }
        })
    }
}
