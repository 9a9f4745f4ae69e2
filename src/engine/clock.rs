//! The protocol's time, which stands still while this process does.
//!
//! When a whole job is suspended and resumed, as Ctrl-Z and schedulers do, no rank must find that
//! the others have been silent for too long.

use std::time::{Duration, Instant};

pub(super) struct Clock {
    now: Duration,
    read: Instant,
    tick: Duration,
    next_tick: Duration,
}

impl Clock {
    /// An engine that runs reads its clock at least once in every `tick`.
    pub fn new(tick: Duration) -> Self {
        Self { now: Duration::ZERO, read: Instant::now(), tick, next_tick: tick }
    }

    /// The time, and whether a tick is due.
    pub fn read(&mut self) -> (Duration, bool) {
        let previous = std::mem::replace(&mut self.read, Instant::now());
        self.now += (self.read - previous).min(2 * self.tick);
        let due = self.now >= self.next_tick;
        if due {
            self.next_tick = self.now + self.tick;
        }
        (self.now, due)
    }

    /// The time at the last reading.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// The moment of the last reading.
    pub fn moment(&self) -> Instant {
        self.read
    }

    pub fn until_tick(&self) -> Duration {
        self.next_tick - self.now
    }
}
