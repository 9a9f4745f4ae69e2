//! Non-blocking TCP and Unix sockets, and the handshake that authenticates a TCP connection.

mod handshake;
mod socket;

pub(crate) use self::handshake::{AuthListener, dial};
pub(crate) use self::socket::{Listener, Socket, UNREACHABLE, bind_tcp};
