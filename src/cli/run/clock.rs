//! The supervisor's clock, which stands still while the job is suspended. So Ctrl-Z uses up neither
//! the grace period nor a timeout.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// For how long the job has been suspended in all. Like a signal, that concerns the whole process.
static SUSPENDED: Mutex<Duration> = Mutex::new(Duration::ZERO);

pub fn now() -> Instant {
    Instant::now() - *SUSPENDED.lock()
}

/// Calls `wait`, and takes the time that it needs off the clock.
pub fn pause_during(wait: impl FnOnce()) {
    let start = Instant::now();
    wait();
    *SUSPENDED.lock() += start.elapsed();
}

/// The moment on this clock at which a wait ends. It is `None` for a wait that never ends.
#[derive(Clone, Copy, PartialEq)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(wait: Duration) -> Self {
        Self(now().checked_add(wait))
    }

    pub fn remaining(self) -> Duration {
        self.0.map_or(Duration::MAX, |moment| moment.saturating_duration_since(now()))
    }

    pub fn has_passed(self) -> bool {
        self.remaining().is_zero()
    }
}
