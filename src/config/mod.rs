//! The settings of a job. [`Config`] holds what the program has set, and [`Settings`] combines that
//! with the `RINGFUSE_*` variables and the defaults.
//!
//! The methods of `Config` that start a job are in the modules that they start.

mod environment;
mod settings;
pub(crate) mod small_allreduce;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

pub(crate) use environment::Environment;
pub(crate) use settings::{Settings, parse_time, show_time};

use crate::error::{Error, error};
use crate::telemetry::StackSource;

/// How data in host memory travels between ranks. Data on a GPU always travels through NCCL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host. Between hosts, MPI if MPI has started the job, otherwise TCP.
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

/// The job's secret. Its `Debug` form hides the text.
#[derive(Clone)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// The builder behind [`init`](crate::init) and [`launch`](crate::launch).
///
/// Each setting also has an environment variable: for example, `fusion_threshold` has
/// `RINGFUSE_FUSION_THRESHOLD`. A value that is set here overrides the variable.
/// Values are checked when the job starts.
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
#[doc(alias = "Settings", alias = "Options")]
pub struct Config {
    transport: Option<Transport>,
    fusion_threshold: Option<usize>,
    plans: Option<bool>,
    send_buffer: Option<usize>,
    start_timeout: Option<Duration>,
    peer_timeout: Option<Duration>,
    stall_warning: Option<Duration>,
    stall_timeout: Option<Duration>,
    coordinator: Option<String>,
    interface: Option<String>,
    secret: Option<Secret>,
    encryption: Option<bool>,
    rank: Option<usize>,
    size: Option<usize>,
    job: Option<String>,
    min_ranks: Option<usize>,
    nccl_library: Option<PathBuf>,
    timeline: Option<PathBuf>,
    stack_source: Option<StackSource>,
}

impl Config {
    /// Makes a config in which every setting comes from its variable, or else has its default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the transport. All ranks must choose the same one. The default is
    /// [`Transport::Auto`].
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// The most bytes that are fused into one batch. 0 turns fusion off. Results do not depend on
    /// this value. It must be the same on all ranks. The default is 16 MiB.
    pub fn fusion_threshold(self, bytes: usize) -> Self {
        Self { fusion_threshold: Some(bytes), ..self }
    }

    /// Whether the ranks learn *plans*. If they repeat the same asynchronous calls between two waits, they
    /// agree on the batches for those calls, and from then on negotiate each batch as one. Results do not
    /// depend on this. If one rank turns it off, all do without plans. That rank also launches no call on a GPU
    /// ahead of the other ranks. The default is true.
    pub fn plans(self, are_on: bool) -> Self {
        Self { plans: Some(are_on), ..self }
    }

    /// The most bytes that a rank keeps as copies of tensors that it has
    /// [sent](crate::Communicator::send) and that have no receive yet. Past this limit, a send waits.
    /// 0 makes every send wait for its receive. The default is 1 GiB.
    pub fn send_buffer(self, bytes: usize) -> Self {
        Self { send_buffer: Some(bytes), ..self }
    }

    /// How long to wait for all ranks to start. The default is 2 minutes.
    pub fn start_timeout(self, timeout: Duration) -> Self {
        Self { start_timeout: Some(timeout), ..self }
    }

    /// How long a rank may send no heartbeat before the job fails. A background thread sends the
    /// heartbeats, so a rank that is busy computing does not time out.
    ///
    /// It must be the same on all ranks. The default is 30 seconds, and [`Duration::MAX`] means
    /// never.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// How long an operation may wait for missing ranks before rank 0 prints a warning. The
    /// default is 60 seconds, and [`Duration::MAX`] means never. Only rank 0's value is used.
    pub fn stall_warning(self, after: Duration) -> Self {
        Self { stall_warning: Some(after), ..self }
    }

    /// How long an operation may wait for missing ranks before the job fails. The default is 30
    /// minutes, and [`Duration::MAX`] means never. Only rank 0's value is used.
    pub fn stall_timeout(self, timeout: Duration) -> Self {
        Self { stall_timeout: Some(timeout), ..self }
    }

    /// The `host:port` on which rank 0 listens, for a job on several hosts without MPI. Such a job
    /// also needs a [`secret`](Self::secret).
    ///
    /// More addresses may follow, separated by commas. They are other addresses of rank 0's host.
    /// In an [elastic](crate::elastic) job they are other hosts at which a new process can ask to
    /// join.
    #[doc(alias = "MASTER_ADDR", alias = "rendezvous")]
    pub fn coordinator(self, address: impl Into<String>) -> Self {
        Self { coordinator: Some(address.into()), ..self }
    }

    /// The name of the network interface on which other hosts reach this rank, such as `eth0`. The
    /// default is the interface that leads to the coordinator.
    #[doc(alias = "NCCL_SOCKET_IFNAME")]
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// A random text of at least 16 characters that is the same on all ranks. Only a process that knows
    /// it is admitted to the job. The secret itself is never sent.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        Self { secret: Some(Secret(secret.into())), ..self }
    }

    /// Whether tensors and control messages between hosts are encrypted. The
    /// default is on. With it off, damage is still detected and repaired, but anyone on the network can
    /// read or change them. It must be the same on all ranks.
    pub fn encryption(self, is_on: bool) -> Self {
        Self { encryption: Some(is_on), ..self }
    }

    /// This process's rank, for a job that no known launcher starts. Such a job also needs a
    /// [`size`](Self::size), and either a [`job`](Self::job) name or a
    /// [`coordinator`](Self::coordinator).
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The number of ranks in the job. It must be set together with [`rank`](Self::rank).
    pub fn size(self, size: usize) -> Self {
        Self { size: Some(size), ..self }
    }

    /// A name that distinguishes this job from other jobs that start on the same host at the same
    /// time, and from earlier runs that used the same coordinator address.
    pub fn job(self, name: impl Into<String>) -> Self {
        Self { job: Some(name.into()), ..self }
    }

    /// The fewest ranks with which an [elastic](crate::elastic) job goes on. It must be the same on
    /// all ranks. If it is not set, an elastic job goes on with a single rank. A job that is not
    /// elastic ignores this setting and prints a warning.
    pub fn min_ranks(self, ranks: usize) -> Self {
        Self { min_ranks: Some(ranks), ..self }
    }

    /// A file in which rank 0 records the operations of all ranks, for viewing in Perfetto. Only
    /// rank 0's value is used.
    ///
    /// See [`Communicator::start_timeline`](crate::Communicator::start_timeline).
    pub fn timeline(self, path: impl Into<PathBuf>) -> Self {
        Self { timeline: Some(path.into()), ..self }
    }

    /// The file from which NCCL is loaded. The default is the system's `libnccl.so.2`.
    pub fn nccl_library(self, path: impl Into<PathBuf>) -> Self {
        Self { nccl_library: Some(path.into()), ..self }
    }

    /// This serves the fronts that are released together with this crate. It is not stable.
    #[doc(hidden)]
    pub fn stack_source(self, source: StackSource) -> Self {
        Self { stack_source: Some(source), ..self }
    }
}

#[cfg(test)]
mod tests;
