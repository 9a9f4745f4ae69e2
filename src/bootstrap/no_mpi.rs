//! Stands in for the `mpi` module in a build without that feature.

use super::Meeting;
use super::launcher::Placement;
use crate::config::Settings;
use crate::error::Result;

/// With no MPI to finalise, nothing has to happen at exit.
pub(crate) fn before_finalize(_: impl FnOnce() -> bool + Send + 'static) {}

pub(super) fn meet(_: Option<&Placement>, _: &Settings) -> Result<Result<Meeting, String>> {
    Ok(Err("this build of ringfuse lacks the `mpi` feature".to_owned()))
}

#[cfg(feature = "cli")]
pub(super) fn library() -> String {
    "none: this build lacks the `mpi` feature".to_owned()
}
