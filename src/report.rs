//! What ranks tell `ringfuse run`, which cannot see it from outside.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::linux::unix;

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// Another rank has failed this one, with this message.
    Blame(String),
    /// This process is a member of that generation of an elastic job.
    Admitted(u64),
    /// All members of that generation are connected, and so have reported their admission.
    Started(u64),
    WorkDone(bool),
}

/// The socket of `ringfuse run`, and this process's number there, if it has started this process.
pub(crate) struct Launcher(Option<(String, usize)>);

impl Launcher {
    pub fn of(settings: &Settings) -> Self {
        Self(settings.launcher.clone().zip(settings.rank))
    }

    /// A launcher that has gone needs no report.
    pub fn tell(&self, report: Report) {
        if let Some((socket, rank)) = &self.0 {
            let _ = SocketAddr::from_abstract_name(socket)
                .and_then(|address| unix::connect(&address))
                .and_then(|socket| {
                    UnixStream::from(socket).write_all(&serde_json::to_vec(&(rank, report))?)
                });
        }
    }
}
