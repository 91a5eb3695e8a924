// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A performance monitoring unit for KVM guests, in userspace.

#![allow(dead_code, unused_imports)]

mod device;
mod guest;
mod sample;
mod spec;
