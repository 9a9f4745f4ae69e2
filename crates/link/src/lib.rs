//! The protocol of the links between hosts. It opens no socket, starts no thread and reads no clock.
//!
//! 1. A [`handshake`] of the [Noise protocol](https://noiseprotocol.org) proves that both ends of a
//!    connection have a [`Credential`] of the job, and gives them a [`Session`].
//! 2. A [`Connection`] carries *records*, which the session encrypts and authenticates.
//! 3. A [`Stream`] spreads its bytes over any number of connections. It keeps each byte until the
//!    other end has acknowledged it, so it loses nothing if a connection breaks or damages a record.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod cipher;
mod connection;
mod credential;
mod format;
pub mod handshake;
mod incoming;
mod outgoing;
mod session;
mod stream;

pub use connection::{Connection, Pipe};
pub use credential::{Credential, KeyPair, PublicKey};
pub use format::{MAX_WINDOW, MIN_WINDOW, TAG_BYTES};
pub use session::Session;
pub use stream::Stream;
