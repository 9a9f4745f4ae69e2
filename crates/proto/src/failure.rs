//! Why an operation or a job has failed, in the form in which members tell each other.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::mirror;

/// What the public `ringfuse::Error` holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    #[serde(with = "mirror::ErrorKind")]
    pub kind: ErrorKind,
    pub message: Arc<str>,
}

/// The class of an `Error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A call was refused for its arguments, on this rank or another. Only that operation fails.
    InvalidArgument,
    /// Ranks disagree about an operation. Only that operation fails.
    Mismatch,
    /// The operation needs a rank that has joined. Only that operation fails.
    Joined,
    /// The operation needs a rank that has closed its communicator. Operations that do not need
    /// that rank still work.
    PeerExited,
    /// This rank has closed the communicator, or this process is a forked child of the rank.
    Closed,
    /// A setting is malformed, missing, or differs between ranks.
    Config,
    /// The ranks could not form a job.
    Startup,
    /// A rank crashed, failed, stopped answering or became unreachable, or it hung in an elastic job. The
    /// job is over, or the elastic job's generation is.
    PeerLost,
    /// An operation waited for some ranks until the stall timeout. The job is over.
    Stalled,
    /// The operating system refused a resource, or ringfuse met a bug of its own. The job is over,
    /// unless the error is that a timeline could not be written.
    System,
    /// CUDA or NCCL is missing or has failed. The job is over.
    Device,
    /// A checkpoint cannot be written, or is damaged, newer or does not fit. The job goes on.
    Checkpoint,
    /// The communicator belongs to a generation of an elastic job that has ended.
    Superseded,
}

/// Builds a [`Failure`] from a kind and a format string.
#[macro_export]
macro_rules! failure {
    ($kind:ident, $($message:tt)+) => {
        $crate::Failure { kind: $crate::ErrorKind::$kind, message: format!($($message)+).into() }
    };
}
