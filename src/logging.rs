// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Logging that a guest cannot repeat.

/// Logs a warning the first time that a process reaches it.
macro_rules! warn_once {
    ($($message:tt)*) => {{
        static LOGGED: std::sync::Once = std::sync::Once::new();
        LOGGED.call_once(|| log::warn!($($message)*));
    }};
}
