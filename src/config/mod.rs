//! Settings: the [`Config`] builder, the `RINGFUSE_*` variables, and their defaults.

mod environment;
mod settings;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

pub(crate) use environment::Environment;
pub(crate) use settings::Settings;

use crate::error::{Error, error};

/// How host data travels between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host. Between hosts, MPI if it has started the job, and else TCP.
    #[default]
    Auto,
    /// Shared memory only. A job that spans hosts fails to start.
    Shm,
    /// TCP, also within a host.
    Tcp,
    /// MPI, also within a host. It needs the `mpi` feature and an MPI launcher.
    Mpi,
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        [Self::Auto, Self::Shm, Self::Tcp, Self::Mpi]
            .into_iter()
            .find(|transport| transport.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| error!(Config, "expected auto, shm, tcp or mpi"))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Mpi => "mpi",
        })
    }
}

/// Text that `Debug` does not show.
#[derive(Clone)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// The builder behind [`init`](crate::init) and [`launch`](crate::launch).
///
/// Each setting is also a variable: `fusion_threshold` is `RINGFUSE_FUSION_THRESHOLD`. A value
/// given here wins over the variable. Values are checked when the job starts.
///
/// ```
/// use std::time::Duration;
///
/// let comm = ringfuse::Config::new()
///     .fusion_threshold(4 << 20)
///     .stall_timeout(Duration::from_secs(600))
///     .init()?;
/// assert_eq!(comm.size(), 1); // no launcher started this process
/// # Ok::<_, ringfuse::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    transport: Option<Transport>,
    fusion_threshold: Option<usize>,
    start_timeout: Option<Duration>,
    peer_timeout: Option<Duration>,
    stall_warning: Option<Duration>,
    stall_timeout: Option<Duration>,
    coordinator: Option<String>,
    interface: Option<String>,
    secret: Option<Secret>,
    rank: Option<usize>,
    size: Option<usize>,
    job: Option<String>,
    min_ranks: Option<usize>,
    nccl_library: Option<PathBuf>,
    timeline: Option<PathBuf>,
}

impl Config {
    /// Leaves every setting to its variable, or else its default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces one transport. All ranks must agree.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// The most bytes that are fused into one batch; 0 turns fusion off. Results do not depend on
    /// it. All ranks must agree. The default is 16 MiB.
    pub fn fusion_threshold(self, bytes: usize) -> Self {
        Self { fusion_threshold: Some(bytes), ..self }
    }

    /// How long to wait for all ranks to start. The default is 2 minutes.
    pub fn start_timeout(self, timeout: Duration) -> Self {
        Self { start_timeout: Some(timeout), ..self }
    }

    /// How long a rank's engine may be silent before the job fails. A busy training loop is not
    /// silence. All ranks must agree. The default is 30 seconds; [`Duration::MAX`] means never.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// How long an operation may wait for missing ranks before rank 0 prints a warning. The
    /// default is 60 seconds; [`Duration::MAX`] means never. Rank 0's value counts.
    pub fn stall_warning(self, after: Duration) -> Self {
        Self { stall_warning: Some(after), ..self }
    }

    /// How long an operation may wait for missing ranks before the job fails. The default is 30
    /// minutes; [`Duration::MAX`] means never. Rank 0's value counts.
    pub fn stall_timeout(self, timeout: Duration) -> Self {
        Self { stall_timeout: Some(timeout), ..self }
    }

    /// The `host:port` on which rank 0 listens, for a job on several hosts without MPI. It needs a
    /// [`secret`](Self::secret). Further addresses may follow, after commas: other ways to reach rank 0,
    /// or in an elastic job, other hosts at which a newcomer can ask.
    pub fn coordinator(self, address: impl Into<String>) -> Self {
        Self { coordinator: Some(address.into()), ..self }
    }

    /// The network interface, by name, on which other hosts reach this rank. The default is the
    /// one that leads to the coordinator.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// Text that every rank knows and that each TCP connection must prove. It is never sent.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        Self { secret: Some(Secret(secret.into())), ..self }
    }

    /// This process's rank, for a job that no known launcher starts. It needs a
    /// [`size`](Self::size), and a [`job`](Self::job) name or a [`coordinator`](Self::coordinator).
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The number of ranks, given together with [`rank`](Self::rank).
    pub fn size(self, size: usize) -> Self {
        Self { size: Some(size), ..self }
    }

    /// A name that tells this job from others that start on the same host at the same time.
    pub fn job(self, name: impl Into<String>) -> Self {
        Self { job: Some(name.into()), ..self }
    }

    /// The fewest ranks with which an [elastic](crate::elastic) job goes on. All ranks must agree. The
    /// default is 1.
    pub fn min_ranks(self, ranks: usize) -> Self {
        Self { min_ranks: Some(ranks), ..self }
    }

    /// A file in which rank 0 records the operations of all ranks, for Perfetto. Rank 0's value
    /// counts. See [`Communicator::start_timeline`](crate::Communicator::start_timeline).
    pub fn timeline(self, path: impl Into<PathBuf>) -> Self {
        Self { timeline: Some(path.into()), ..self }
    }

    /// The file from which NCCL is loaded. The default is the system's `libnccl.so.2`.
    pub fn nccl_library(self, path: impl Into<PathBuf>) -> Self {
        Self { nccl_library: Some(path.into()), ..self }
    }
}

#[cfg(test)]
#[path = "../../tests/unit/config.rs"]
mod tests;
