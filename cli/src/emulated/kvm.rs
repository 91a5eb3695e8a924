// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Gives an image the emulated host's kernel.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use crate::assets::Assets;
use crate::image::{self, Image};
use crate::protocol::job::{Job, Role};

/// Adds KVM to `image`. Returns the kernel that it belongs to, and a job that loads it.
pub fn add_kvm(
    assets: &Assets,
    image: &mut Image,
    command: Vec<OsString>,
) -> Result<(PathBuf, Job)> {
    let kernel = assets.host_kernel()?;
    let mut job = Job::new(Role::EmulatedHost, command);
    job.modules = image.add_modules(image::MODULES, kernel.modules);
    job.env.push(("VM_PMU_HOST".into(), "kvm".into()));
    Ok((kernel.vmlinux, job))
}
