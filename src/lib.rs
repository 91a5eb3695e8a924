//! A performance monitoring unit for KVM guests, in userspace.
