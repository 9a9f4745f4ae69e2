//! Guesses whether an asynchronous call will be waited for before the next call is made.
//!
//! Such a call is *alone*: there is nothing to fuse it with, and waking the background thread costs several
//! times as much as a small call does. So it first tries the unnegotiated path, as a blocking call does. A
//! wrong guess costs no more than that path's short wait for the other ranks.
//!
//! The guess depends on the order of the program's calls and not on time, so ranks that run the same
//! program guess alike. Threads may race here, which only spoils a guess.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// After a miss, a call tries again when the count of its uses is a multiple of this. The ranks thus
/// try again together, even if only some have tried before.
const RETRY_PERIOD: u32 = 32;

/// A communicator's latest call.
#[derive(Default)]
pub(super) struct Latest {
    number: AtomicU32,
    has_ended: AtomicBool,
}

/// How the program has used one descriptor.
#[derive(Default)]
pub(crate) struct Habit {
    latest: Arc<Latest>,
    /// The number of the descriptor's latest call, and how many it has had.
    number: AtomicU32,
    uses: AtomicU32,
    /// Whether that call has begun after the end of the communicator's previous one.
    has_begun_alone: AtomicBool,
    /// Whether it has also ended before the next one began.
    was_alone: AtomicBool,
    is_alone: AtomicBool,
    has_missed: AtomicBool,
}

impl Habit {
    pub(super) fn new(latest: Arc<Latest>) -> Self {
        Self { latest, ..Self::default() }
    }

    #[inline]
    pub(super) fn begin_call(&self) {
        if count(&self.uses).is_multiple_of(RETRY_PERIOD) {
            self.has_missed.store(false, Relaxed);
        }
        self.number.store(count(&self.latest.number), Relaxed);
        let begins_alone = take(&self.latest.has_ended);
        self.has_begun_alone.store(begins_alone, Relaxed);
        let is_alone = begins_alone & take(&self.was_alone);
        self.is_alone.store(is_alone && !self.has_missed.load(Relaxed), Relaxed);
    }

    #[inline]
    pub(super) fn end_call(&self) {
        if self.number.load(Relaxed) == self.latest.number.load(Relaxed) {
            self.latest.has_ended.store(true, Relaxed);
            self.was_alone.store(self.has_begun_alone.load(Relaxed), Relaxed);
        }
    }

    /// The guess for the call that has just begun.
    #[inline]
    pub fn is_alone(&self) -> bool {
        self.is_alone.load(Relaxed)
    }

    /// Says that the unnegotiated path has not served the call.
    pub fn note_miss(&self) {
        self.has_missed.store(true, Relaxed);
    }
}

// A load and a store take a tenth of the time of an atomic exchange.

fn count(counter: &AtomicU32) -> u32 {
    let next = counter.load(Relaxed).wrapping_add(1);
    counter.store(next, Relaxed);
    next
}

fn take(flag: &AtomicBool) -> bool {
    let was_set = flag.load(Relaxed);
    flag.store(false, Relaxed);
    was_set
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The guesses for four steps, each of which makes so many calls of one descriptor and then waits.
    fn guesses(calls: usize) -> Vec<bool> {
        let (habit, mut guesses) = (Habit::default(), Vec::new());
        for _ in 0..4 {
            for _ in 0..calls {
                habit.begin_call();
                guesses.push(habit.is_alone());
            }
            (0..calls).for_each(|_| habit.end_call());
        }
        guesses
    }

    #[test]
    fn a_call_is_alone_once_it_has_been_but_never_in_a_burst_of_equal_calls() {
        assert_eq!(guesses(1), [false, false, true, true]);
        assert_eq!(guesses(2), [false; 8]);
    }
}
