//! What the program has been told of the failures in one job, which decides how the rank leaves the job.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::error::{ErrorKind, Failure};

#[derive(Default)]
pub struct Told {
    knows_of_lost_ranks: AtomicBool,
    timeout: Mutex<Option<String>>,
}

impl Told {
    /// Notes how the program's latest call or wait has ended.
    pub fn note(&self, failure: Option<&Failure>) {
        if failure.is_some_and(Failure::is_about_ranks) {
            self.knows_of_lost_ranks.store(true, Relaxed);
        }
        self.set_timeout(match failure {
            Some(Failure::Library(ErrorKind::Stalled, message)) => Some(message.clone()),
            _ => None,
        });
    }

    /// Whether a call has failed because a rank or the job has ended. The others probably have too.
    pub fn knows_of_lost_ranks(&self) -> bool {
        self.knows_of_lost_ranks.load(Relaxed)
    }

    /// The error of the latest wait, if that has timed out.
    pub fn timeout(&self) -> Option<String> {
        self.timeout.lock().clone()
    }

    pub fn set_timeout(&self, error: Option<String>) {
        *self.timeout.lock() = error;
    }
}
