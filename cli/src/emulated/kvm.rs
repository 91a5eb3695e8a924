// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Gives an image the emulated host's kernel.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use crate::assets::Assets;
use crate::image::Image;
use crate::protocol::job::{Job, Role};

/// Adds KVM to `image`. Returns the kernel that it belongs to, and a job that loads it.
pub fn add_kvm(
    assets: &Assets,
    image: &mut Image,
    command: Vec<OsString>,
) -> Result<(PathBuf, Job)> {
    let kernel = assets.host_kernel()?;
    let mut modules = Vec::new();
    for (index, source) in kernel.modules.iter().enumerate() {
        let path = PathBuf::from(format!("/run/vm-pmu/modules/{index}.ko"));
        image.add_file(&path, source);
        modules.push(path);
    }
    let mut job = Job::new(Role::EmulatedHost { modules }, command);
    job.env.push(("VM_PMU_HOST".into(), "kvm".into()));
    Ok((kernel.vmlinux, job))
}
