// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What passes between a machine and whoever runs it.
//!
//! A [`job`] goes in, as a file of the initramfs. Messages come out, with output, files and the exit
//! status: from our guests through the [`mailbox`], and from the emulated host as a byte stream on a
//! virtio serial port. A guest of `run` also has a [`link`], for the host's files and for each
//! [`order`]. All else that goes in is word that the time is up: see [`timeout`].

mod hint;
pub mod job;
pub mod link;
pub mod mailbox;
mod message;
pub mod order;
pub mod pack;
mod receiver;
pub mod timeout;
mod unpack;

pub use self::message::{Decoder, Encoder, Header, Kind, MAX_PAYLOAD, Sink, Stream};
pub use self::receiver::Receiver;

#[cfg(test)]
mod tests;
