//! The one error type of the library.

use std::fmt;
use std::sync::Arc;

/// A result whose error is ringfuse's [`Error`] unless stated otherwise.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, to whom, and what to do about it.
///
/// Branch on [`kind`](Self::kind). The message is for people and may change between releases.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

/// The class of an [`Error`].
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
    /// A rank crashed, failed, stopped answering or became unreachable. The job is over.
    PeerLost,
    /// An operation waited for some ranks until the stall timeout. The job is over.
    Stalled,
    /// The operating system refused a resource, or ringfuse met a bug of its own. The job is over.
    System,
    /// CUDA or NCCL is missing or has failed. The job is over.
    Device,
    /// A checkpoint cannot be written, or is damaged, newer or does not fit. The job goes on.
    Checkpoint,
    /// The communicator belongs to a generation of an [elastic](crate::elastic) job that has ended.
    Superseded,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Arc<str>>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The class of this error, which tells whether the communicator is still usable.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether a rank has gone or come, so that an [elastic](crate::elastic) job can go on in a new
    /// generation.
    pub fn is_about_members(&self) -> bool {
        matches!(self.kind, ErrorKind::PeerLost | ErrorKind::PeerExited | ErrorKind::Superseded)
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Readable, because this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.message, self.kind)
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}
pub(crate) use error;
