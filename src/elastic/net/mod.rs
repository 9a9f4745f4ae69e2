//! The network of the consensus: how the processes of an elastic job find each other, send
//! messages, and learn of each other's deaths. No tensor travels this way.
//!
//! A *seed address* is where a process that knows no other process can ask for the job. In a job on
//! one host, the seed addresses are numbered local sockets. Otherwise they are the addresses in
//! `RINGFUSE_COORDINATOR`.

mod address;
#[cfg_attr(not(feature = "cli"), expect(dead_code))]
mod death_watch;
mod discovery;
mod inbound;
mod peer_net;
mod state_file;

#[cfg(feature = "cli")]
pub(crate) use self::death_watch::{DeathWatch, ProofOfDeath};
pub(super) use self::discovery::Discovery;
pub(super) use self::peer_net::PeerNet;
