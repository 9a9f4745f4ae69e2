//! The ways in which a start through the launcher's store can fail.

use crate::error::Error;

pub(crate) enum Failure {
    /// The store cannot be used, but the job may start in another way. The text completes a
    /// sentence that starts with "but".
    Unusable(String),
    /// Some rank has not come to the store.
    TimedOut,
    /// The store works, and the job cannot start for this reason.
    Fatal(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}
