// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vm-pmu image`: writes the guest test image.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;

use crate::assets::Assets;
use crate::image::{Image, Initramfs};
use crate::protocol::job::{Job, Role};

#[derive(Debug, Args)]
pub struct ImageArgs {
    /// The folder for vmlinux, bzImage and initramfs.cpio
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    #[command(flatten)]
    pub assets: Assets,
}

/// The image's initramfs. It depends on nothing but this executable and its libraries.
pub fn initramfs() -> Result<Initramfs> {
    let mut job = Job::new(Role::Selftest, Vec::new());
    job.env.clear();
    // Throttling would lose samples.
    job.sysctls = vec![("kernel/perf_cpu_time_max_percent".into(), "0".into())];
    Image::bare()?.pack(&job)
}

/// `vm-pmu image`.
pub fn image(args: &ImageArgs) -> Result<u8> {
    let initramfs = initramfs()?;
    let (kernel, vmlinux) = (args.assets.kernel_image()?, args.assets.guest_kernel()?);
    let bzimage = (kernel != vmlinux).then_some(("bzImage", kernel));
    let files = [("vmlinux", vmlinux), ("initramfs.cpio", initramfs.path())];
    for (name, source) in files.into_iter().chain(bzimage) {
        let path = args.out.join(name);
        install(&source, &args.out, &path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        log::info!("wrote {}", path.display());
    }
    Ok(0)
}

/// Copies a file whole or not at all, even onto itself.
fn install(source: &Path, dir: &Path, path: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    let mut draft = tempfile::Builder::new().make_in(dir, |draft| File::create_new(draft))?;
    io::copy(&mut File::open(source)?, draft.as_file_mut())?;
    draft.persist(path)?;
    Ok(())
}
