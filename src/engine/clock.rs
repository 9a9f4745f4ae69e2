//! A clock that stands still while this process is suspended.
//!
//! Ctrl-Z and job schedulers suspend a whole job and resume it later. On this clock, no rank then finds
//! that the others have been silent for too long.

use std::time::{Duration, Instant};

pub(crate) struct Clock {
    now: Duration,
    read: Instant,
    tick: Duration,
    next_tick: Duration,
}

impl Clock {
    /// The owner must read the clock at least once in every `tick` while the process runs. A longer gap
    /// counts as a suspension, and advances the clock by only two ticks.
    pub fn new(tick: Duration) -> Self {
        Self { now: Duration::ZERO, read: Instant::now(), tick, next_tick: tick }
    }

    /// The time since the clock was made, and whether a tick is due.
    pub fn read(&mut self) -> (Duration, bool) {
        let previous = std::mem::replace(&mut self.read, Instant::now());
        self.now += (self.read - previous).min(2 * self.tick);
        let due = self.now >= self.next_tick;
        if due {
            self.next_tick = self.now + self.tick;
        }
        (self.now, due)
    }

    /// Whether [`read`](Self::read) would find a tick due at `moment`.
    pub fn is_tick_due_at(&self, moment: Instant) -> bool {
        moment - self.read >= self.until_tick()
    }

    /// The time at the last reading.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// The real time at the last reading.
    pub fn moment(&self) -> Instant {
        self.read
    }

    pub fn until_tick(&self) -> Duration {
        self.next_tick - self.now
    }
}
