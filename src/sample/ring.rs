// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Privilege levels.

/// A privilege level, as a PMU tells them apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Ring {
    /// Ring 0.
    #[default]
    Kernel,
    /// Rings 1 to 3.
    User,
}

impl Ring {
    pub(crate) fn of_selector(selector: u16) -> Self {
        match selector & 3 {
            0 => Self::Kernel,
            _ => Self::User,
        }
    }
}

/// A set of privilege levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Rings {
    pub(crate) kernel: bool,
    pub(crate) user: bool,
}

impl Rings {
    pub(crate) const ALL: Self = Self {
        kernel: true,
        user: true,
    };
    pub(crate) const USER: Self = Self {
        kernel: false,
        user: true,
    };

    pub(crate) fn contains(self, ring: Ring) -> bool {
        match ring {
            Ring::Kernel => self.kernel,
            Ring::User => self.user,
        }
    }
}
