// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the tracer asks of the debug hardware.

/// Where the vCPU is to stop next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Watch {
    /// Instructions to stop at, at the cost of the guest's own breakpoints if need be.
    pub(crate) needed: [Option<u64>; 3],
    /// A byte after whose next access to stop, at the same cost.
    pub(crate) data: Option<u64>,
    /// Instructions to stop at if debug registers are left over.
    pub(crate) wanted: [Option<u64>; 2],
    /// The guest's own debug register that fires first on the way, if any may.
    pub(crate) guests_first: Option<usize>,
    pub(crate) block_interrupts: bool,
    /// A breakpoint on the current instruction is to fire, not to be passed.
    pub(crate) stop_here: bool,
}
