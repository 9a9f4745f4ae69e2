//! The handshake by which an engine sleeps without missing news, and is woken only if it sleeps.
//!
//! The engine calls [`arm`](Doorbell::arm), looks for news once more, and then sleeps. Whoever has
//! news publishes it and then calls [`ring`](Doorbell::ring). Each has a fence between its write
//! and its read, so at least one of them sees the other's write.

use super::atomic::Ordering::{Relaxed, SeqCst};
use super::atomic::{AtomicU32, fence};

const AWAKE: u32 = 0;

/// How lightly an engine sleeps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rest {
    /// It has operations pending, and any news wakes it.
    Waiting = 1,
    /// It has none, and only urgent news wakes it. So a peer's request does not wake the background
    /// thread between two blocking calls, which would cost more than the calls themselves.
    Idle = 2,
}

#[derive(Clone, Copy)]
pub(crate) struct Doorbell<'a>(pub &'a AtomicU32);

impl Doorbell<'_> {
    pub fn arm(self, rest: Rest) {
        self.0.store(rest as u32, Relaxed);
        fence(SeqCst);
    }

    pub fn disarm(self) {
        self.0.store(AWAKE, Relaxed);
    }

    pub fn is_armed(self, rest: Rest) -> bool {
        self.0.load(Relaxed) == rest as u32
    }

    /// Returns whether the caller must wake the engine. Of many callers, one is told to.
    #[must_use]
    pub fn ring(self, urgent: bool) -> bool {
        fence(SeqCst);
        let state = self.0.load(Relaxed);
        let disturbs = state == Rest::Waiting as u32 || (urgent && state != AWAKE);
        disturbs && self.0.swap(AWAKE, Relaxed) != AWAKE
    }
}
