//! The handshake by which an engine sleeps without missing news, and is woken only if it sleeps.
//!
//! The engine [`set`](SleepFlag::set)s its flag, looks for news once more, and then sleeps. A thread
//! or process that has news publishes it, and then asks whether it [`must_wake`](SleepFlag::must_wake)
//! the engine. Each side has a fence between its write and its read, so at least one side sees the
//! other's write.

use crate::primitives::atomic::Ordering::{Relaxed, SeqCst};
use crate::primitives::atomic::{AtomicU32, fence};

const AWAKE: u32 = 0;

/// Which news wakes a sleeping engine.
#[derive(Clone, Copy, PartialEq)]
pub enum SleepState {
    /// The engine has operations pending, and any news wakes it.
    Waiting = 1,
    /// The engine has no operations, and only urgent news wakes it. So a peer's request does not wake
    /// the background thread between two blocking calls, which would cost more than the calls do.
    Idle = 2,
}

/// A word in shared memory that says whether an engine sleeps.
#[derive(Clone, Copy)]
pub struct SleepFlag<'a>(pub &'a AtomicU32);

impl SleepFlag<'_> {
    pub fn set(self, state: SleepState) {
        self.0.store(state as u32, Relaxed);
        fence(SeqCst);
    }

    pub fn clear(self) {
        self.0.store(AWAKE, Relaxed);
    }

    pub fn is(self, state: SleepState) -> bool {
        self.0.load(Relaxed) == state as u32
    }

    /// Whether the caller, which has just published news, must wake the engine. If so, this clears
    /// the flag, so that only one of several callers sends a wake-up.
    #[must_use]
    pub fn must_wake(self, is_urgent: bool) -> bool {
        fence(SeqCst);
        let state = self.0.load(Relaxed);
        let is_wanted = state == SleepState::Waiting as u32 || (is_urgent && state != AWAKE);
        is_wanted && self.0.swap(AWAKE, Relaxed) != AWAKE
    }
}
