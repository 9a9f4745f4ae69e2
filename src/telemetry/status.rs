//! What `ringfuse status` and a member say to each other, and how the command finds the members.
//!
//! Each member listens on an abstract Unix socket whose name has the user, the job and the member in
//! it. The kernel lists those names, so nothing has to be registered or cleaned up.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::time::Duration;

use proto::{Member, MemberId, Report};
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The one message that the command sends.
#[derive(Serialize, Deserialize)]
pub(crate) struct StatusRequest {
    pub wants_stacks: bool,
}

/// A member first sends `Job`, and then its own report. The lowest member of a host also passes on the
/// reports of the other hosts' members.
#[derive(Serialize, Deserialize)]
pub(crate) enum StatusReply {
    Job(JobDescription),
    Report(Box<Report>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct JobDescription {
    /// The command line of the process that answers.
    pub command: String,
    pub age: Duration,
    pub members: Vec<Member>,
}

/// The parts of a socket's name. Its form must stay the same in all versions.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StatusAddress {
    pub job: String,
    pub member: MemberId,
    pub version: String,
}

impl StatusAddress {
    pub fn socket_address(&self) -> std::io::Result<SocketAddr> {
        let Self { job, member, version } = self;
        SocketAddr::from_abstract_name(format!("{}{job}/{member}/{version}", prefix()))
    }

    /// The addresses of this user's members on this host. One may be listed more than once.
    pub fn all() -> std::io::Result<Vec<Self>> {
        let table = std::fs::read("/proc/thread-self/net/unix")?;
        let prefix = format!(" @{}", prefix());
        let parse = |row: &str| {
            let mut parts = row.split_once(&prefix)?.1.splitn(3, '/');
            let job = parts.next()?.to_owned();
            let member = parts.next()?.parse().ok()?;
            Some(Self { job, member, version: parts.next()?.to_owned() })
        };
        Ok(String::from_utf8_lossy(&table).lines().filter_map(parse).collect())
    }
}

fn prefix() -> String {
    format!("ringfuse/{}/status/", rustix::process::geteuid().as_raw())
}
