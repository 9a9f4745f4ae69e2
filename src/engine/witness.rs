//! Whether this member has been failed by another one. Whoever started the ranks needs to know, in
//! order to tell the cause of a failure from its echoes.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::OnceLock;

use crate::error::{Error, ErrorKind};
use crate::linux::unix;

pub(super) struct Witness {
    /// The socket of `ringfuse run`, and this process's number there.
    launcher: Option<(String, usize)>,
    /// Set once: whether the first trouble came from elsewhere.
    is_victim: OnceLock<bool>,
}

impl Witness {
    pub fn new(launcher: Option<(String, usize)>) -> Self {
        Self { launcher, is_victim: OnceLock::new() }
    }

    /// Before a caller can see `error`.
    pub fn observe(&self, error: &Error) {
        if matches!(error.kind(), ErrorKind::PeerExited | ErrorKind::PeerLost)
            && self.is_victim.set(true).is_ok()
            && let Some((socket, rank)) = &self.launcher
        {
            // A launcher that has gone needs no report.
            let _ = SocketAddr::from_abstract_name(socket)
                .and_then(|address| unix::connect(&address))
                .and_then(|socket| {
                    UnixStream::from(socket).write_all(format!("{rank} {error}").as_bytes())
                });
        }
    }

    /// This member ends the job or leaves it, so whatever follows may be its own doing.
    pub fn confess(&self) {
        let _ = self.is_victim.set(false);
    }

    pub fn is_victim(&self) -> bool {
        self.is_victim.get() == Some(&true)
    }
}
