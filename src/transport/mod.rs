//! Moves bytes between members, and knows nothing of tensors. No call in this module blocks.
//!
//! A [`Link`] connects two peers, through shared memory ([`shm`]), a socket ([`tcp`]) or another
//! library ([`external`]). A [`Mesh`] holds one rank's data links to all other ranks.

mod external;
mod link;
mod mesh;
mod shm;
mod step;
mod tcp;

pub(crate) use self::external::{ExternalLink, ExternalTransport};
pub(crate) use self::link::Link;
pub(crate) use self::mesh::{Links, Mesh, NetTransport, TcpPeers, data_link_error};
pub(crate) use self::shm::{GatherSlots, Notifier, Segment, ShmLink, WakeSocket};
pub(crate) use self::step::{FuturePoller, Polled, Step, drive, yield_now};
pub(crate) use self::tcp::{
    AuthListener, Endpoint, LinkId, Listener, Network, Peer, Socket, TcpLink, bind_tcp, dial,
    is_refused, is_wrong_key,
};
