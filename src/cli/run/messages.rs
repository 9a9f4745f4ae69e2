//! What the supervisor and a host tell each other, and how that travels over ssh's pipes.
//!
//! The agent first prints a [`greeting`]. After that, each message is a [frame]. Both ends
//! send heartbeats, so that each notices a connection that has broken without closing.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use crossbeam::channel::{Receiver, select};
use proto::{Rank, frame};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::addresses::HostNetwork;
use crate::elastic::ProofOfDeath;
use crate::telemetry::LauncherReport;

/// More than the arguments and the environment of a process can take.
const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// The line by which the supervisor tells the agent's messages from what a login script prints. It
/// must start in the same way in all versions.
pub const GREETING_START: &str = "ringfuse agent ";

pub fn greeting() -> String {
    format!("{GREETING_START}{}\n", env!("CARGO_PKG_VERSION"))
}

/// What all ranks of a host have in common. It is the first message to an agent.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub program: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: PathBuf,
    /// How many ports the host must reserve for the ranks. It is 0 for a job on one host.
    pub ports: usize,
    pub interface: Option<String>,
    /// Whether the host must prove the deaths of its ranks to other hosts.
    pub proves_deaths: bool,
    /// How long either end of the connection may be silent.
    pub peer_timeout: Duration,
    pub grace: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Command {
    Start {
        rank: Rank,
        variables: Vec<(String, String)>,
        /// How many ranks share the host's cores.
        local_ranks: usize,
    },
    Signal {
        rank: Rank,
        number: i32,
    },
    /// Stops the host's ranks and their descendants.
    Suspend,
    Resume,
    /// The next part of rank 0's standard input. It is empty at the end.
    Input(Vec<u8>),
    /// A rank of an elastic job has died on another host.
    Death(ProofOfDeath),
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The host can start ranks.
    Ready(HostNetwork),
    /// The host takes no further part, for this reason. Its ranks have been killed, or soon will be.
    Closed(String),
    /// An ssh server has dropped the login. This comes in place of `Closed`, and no agent sends it.
    LoginDropped,
    /// `code` is the exit code that a shell would give.
    CannotStart {
        rank: Rank,
        why: String,
        code: u8,
    },
    Output {
        rank: Rank,
        stream: Stream,
        bytes: Vec<u8>,
    },
    /// Rank 0 has taken the latest [`Command::Input`], so the next may follow.
    InputTaken,
    Report {
        rank: Rank,
        report: LauncherReport,
    },
    /// `status` is as `waitpid` gives it. All reports of the rank have come before.
    Exited {
        rank: Rank,
        pid: i32,
        status: i32,
    },
    Death(ProofOfDeath),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Writes the messages of both channels until `messages` is closed, with heartbeats in between.
/// `output` is meant to be a bounded channel, which slows its senders down to the pipe's speed.
pub fn write_all<T: Serialize>(
    mut to: impl Write,
    messages: &Receiver<T>,
    output: &Receiver<T>,
    peer_timeout: Duration,
) -> io::Result<()> {
    let interval = (peer_timeout / 8).min(Duration::from_secs(1));
    loop {
        select! {
            recv(messages) -> message => match message {
                Ok(message) => write(&mut to, &message)?,
                Err(_) => return output.try_iter().try_for_each(|last| write(&mut to, &last)),
            },
            recv(output) -> message => match message {
                Ok(message) => write(&mut to, &message)?,
                Err(_) => write_frame(&mut to, &frame::HEARTBEAT)?,
            },
            default(interval) => write_frame(&mut to, &frame::HEARTBEAT)?,
        }
    }
}

pub fn write(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    write_frame(to, &frame::encode(message).map_err(io::Error::other)?)
}

fn write_frame(to: &mut impl Write, frame: &[u8]) -> io::Result<()> {
    to.write_all(frame)?;
    to.flush()
}

/// Reads the next message, and skips the heartbeats before it.
pub fn read<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    postcard::from_bytes(&read_body(from)?).map_err(|_| damaged())
}

/// Reads the body of the next frame that is no heartbeat.
pub fn read_body(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut header = frame::HEARTBEAT;
    while header == frame::HEARTBEAT {
        from.read_exact(&mut header)?;
    }
    let length = frame::body_length(header, MAX_MESSAGE_BYTES).map_err(|_| damaged())?;
    let mut body = vec![0; length];
    from.read_exact(&mut body)?;
    Ok(body)
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it carries something else than ringfuse's messages")
}

/// A pipe whose reads fail with `TimedOut` after `timeout` without data.
pub struct TimedReader<R> {
    pub pipe: R,
    pub timeout: Duration,
}

impl<R: AsFd> Read for TimedReader<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let timeout = Timespec::try_from(self.timeout).ok();
        match poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], timeout.as_ref())? {
            0 => Err(ErrorKind::TimedOut.into()),
            _ => Ok(rustix::io::read(&self.pipe, bytes)?),
        }
    }
}
