//! The errors that matter to the program although no caller is left to get them: that of a send which
//! has returned, and that of a dropped handle whose operation has an effect without the handle.
//!
//! `close` returns such an error. If the program never calls that, the process's exit fails instead.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use crate::error::{Error, ErrorKind};
use crate::sys::exit::check_at_exit;

#[derive(Default)]
pub(crate) struct Unreported {
    /// The first error that has failed only its own operation.
    of_operation: OnceLock<Error>,
    /// The first error that has ended the job or a process set.
    of_job: OnceLock<Error>,
    /// Whether a caller has got an error of the second sort. It then expects that of all operations.
    knows_of_end: AtomicBool,
    is_dismissed: AtomicBool,
}

impl Unreported {
    /// `what` says which sort of operation has failed.
    pub fn record(self: &Arc<Self>, what: &str, error: &Error) {
        let first = if ends_all_operations(error) { &self.of_job } else { &self.of_operation };
        first.get_or_init(|| {
            let this = self.clone();
            check_at_exit(move || {
                let error = this.error().filter(|_| !this.is_dismissed.load(Relaxed));
                error.map(|error| error.to_string())
            });
            Error::new(error.kind(), format!("{what}: {error}"))
        });
    }

    /// Notes an error that a caller has got.
    pub fn note_reported(&self, error: &Error) {
        if ends_all_operations(error) {
            self.knows_of_end.store(true, Relaxed);
        }
    }

    pub fn error(&self) -> Option<Error> {
        self.error_unless(self.knows_of_end.load(Relaxed))
    }

    /// For a front that keeps track itself of whether its program `knows_of_end`.
    pub fn error_unless(&self, knows_of_end: bool) -> Option<Error> {
        self.of_operation.get().or(self.of_job.get().filter(|_| !knows_of_end)).cloned()
    }

    /// Leaves the exit status to the program, which knows that this rank has not ended well.
    pub fn dismiss(&self) {
        self.is_dismissed.store(true, Relaxed);
    }
}

fn ends_all_operations(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), PeerLost | Stalled | System | Device | Superseded)
}
