//! Reports from a rank to `ringfuse run`, about things that a parent process cannot observe itself.
//!
//! Each report is sent as JSON, together with the rank, on a connection of its own.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use proto::{Rank, Usage};
use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::sys::unix;

#[derive(Serialize, Deserialize)]
pub(crate) enum LauncherReport {
    /// This rank has failed because of another rank, with this error message. `ringfuse run` then
    /// does not name this rank as the cause of the job's failure.
    // The launcher may be of another release, so the name in the JSON stays.
    #[serde(rename = "Blame")]
    PeerError(String),
    /// This process is a member of the elastic job's generation with this number.
    Admitted(u64),
    /// The ranks that the launcher gave the members of the generation with this number. This comes
    /// before `Started`, because the `Admitted` reports of other hosts may come after that.
    Members(u64, Vec<usize>),
    /// All members of the generation with this number are connected. Each of them has therefore
    /// sent its `Admitted` report.
    Started(u64),
    /// Whether the elastic job's work is done. If it is, `ringfuse run` restarts no rank.
    WorkDone(bool),
    /// The other ranks have waited for this rank until the stall timeout, and have given up on it.
    Hung,
    /// The program of a rank that has hung is running again.
    Resumed,
    /// How the ranks of this process have spent their time in the job with this id, which has ended.
    Summary(String, Vec<(Rank, Usage)>),
}

/// Holds the name of the socket of `ringfuse run`, and the rank that it gave this process. If this
/// process was started in another way, the client holds nothing and sends nothing.
pub(crate) struct LauncherClient(Option<(String, usize)>);

impl LauncherClient {
    pub fn of(settings: &Settings) -> Self {
        Self(settings.launcher.clone().zip(settings.rank))
    }

    /// Errors are ignored, because a launcher that has ended needs no report.
    pub fn send(&self, report: LauncherReport) {
        if let Some((socket, rank)) = &self.0 {
            let _ = SocketAddr::from_abstract_name(socket)
                .and_then(|address| unix::connect(&address))
                .and_then(|socket| {
                    UnixStream::from(socket).write_all(&serde_json::to_vec(&(rank, report))?)
                });
        }
    }
}
