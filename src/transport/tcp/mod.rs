//! Non-blocking TCP and Unix sockets, and the links that are made of them.
//!
//! The crate `link` has the protocol. [`handshake`] runs its start on a socket, a [`TcpLink`] keeps one
//! stream connected, and a [`Network`] serves all of a member's TCP links.

mod handshake;
mod network;
mod socket;
mod tcp_link;

pub(crate) use self::handshake::{AuthListener, dial, is_refused, is_wrong_key};
pub(crate) use self::network::{Endpoint, Network};
pub(crate) use self::socket::{Listener, Socket, bind_tcp};
pub(crate) use self::tcp_link::{LinkId, Peer, TcpLink};
