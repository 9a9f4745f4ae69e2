//! The one error type of the library.

use std::fmt;
use std::sync::Arc;

pub use proto::ErrorKind;
use proto::Failure;

/// A result whose error is ringfuse's [`Error`] unless stated otherwise.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, to whom, and what to do about it.
///
/// Branch on [`kind`](Self::kind). The message is for people and may change between releases.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(pub(crate) Failure);

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Arc<str>>) -> Self {
        Self(Failure { kind, message: message.into() })
    }

    /// The class of this error, which tells whether the communicator is still usable.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the cause is that a rank has left or arrived. After such an error, an
    /// [elastic](crate::elastic) job can go on in a new generation.
    #[doc(alias = "is_retryable")]
    pub fn is_about_members(&self) -> bool {
        matches!(self.kind(), ErrorKind::PeerLost | ErrorKind::PeerExited | ErrorKind::Superseded)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// This form is meant for people too, because `unwrap` and a failing `main` print it.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($($arguments:tt)+) => { $crate::error::Error(proto::failure!($($arguments)+)) };
}
pub(crate) use error;
