//! Reports from a rank to `ringfuse run`, about things that a parent process cannot observe itself.
//!
//! Each report is one [frame] on a connection of its own. The frame also has the rank and the version
//! of ringfuse, because a program may be built with another version than the command that starts it.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use proto::{Rank, Usage, frame};
use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::sys::unix;

/// The form of a report is the same in all versions that differ only in their third number.
const VERSION: &str =
    concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"));

#[derive(Serialize, Deserialize)]
pub(crate) enum LauncherReport {
    /// This rank has failed because of another rank, with this error message. `ringfuse run` then
    /// does not name this rank as the cause of the job's failure.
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
    /// This process is looking for its elastic job, so other ranks can be replaced while it runs.
    Elastic,
    /// All members of the elastic job are newcomers, so none has the job's state.
    StateLost,
}

impl LauncherReport {
    /// Returns the rank and the report that a frame's body holds.
    pub fn decode(body: &[u8]) -> Result<(Rank, Self), String> {
        let damaged = |_| "a rank has sent a damaged report".to_owned();
        let (version, rest) = postcard::take_from_bytes::<&str>(body).map_err(damaged)?;
        if version != VERSION {
            return Err(format!(
                "the program uses ringfuse {version} but this command is of {VERSION}, so it cannot \
                 read the ranks' reports. It needs those to name the rank that failed first, and to \
                 restart ranks. Use the command of {version}"
            ));
        }
        postcard::from_bytes(rest).map_err(damaged)
    }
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
            let _ = send(socket, *rank, &report);
        }
    }
}

fn send(socket: &str, rank: Rank, report: &LauncherReport) -> io::Result<()> {
    let frame = frame::encode(&(VERSION, rank, report)).map_err(io::Error::other)?;
    let socket = unix::connect(&SocketAddr::from_abstract_name(socket)?)?;
    UnixStream::from(socket).write_all(&frame)
}

#[cfg(test)]
mod tests {
    use super::{LauncherReport, VERSION};

    #[test]
    fn only_a_report_of_this_version_is_read() {
        let decode = |version: &str| {
            let body = postcard::to_stdvec(&(version, 3_usize, LauncherReport::Admitted(7)));
            LauncherReport::decode(&body.unwrap())
        };
        assert!(matches!(decode(VERSION), Ok((3, LauncherReport::Admitted(7)))));
        assert!(decode("99.1").is_err_and(|why| why.contains("uses ringfuse 99.1")));
    }
}
