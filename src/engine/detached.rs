//! Bounds the *detached* operations: those in flight for which the program holds no handle.
//!
//! Nothing else keeps a rank that never waits from queueing operations without end. So at a limit, its
//! asynchronous calls wait for room. That could deadlock, because the other ranks may first need a call
//! that this rank has yet to make. Failing the one call would not do either: it would have to take its
//! round, and so its place in the queue. So a wait during which nothing moves fails the job.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Completion, Reply};
use crate::error::{Error, error};

const MOST_OPERATIONS: usize = 1 << 16;
const MOST_BYTES: usize = 1 << 30;

/// The detached operations of one rank. A thread that drives several ranks must be able to give each its
/// call, so ranks do not share a limit.
pub(crate) struct Detached {
    /// How an error refers to the rank.
    who: String,
    /// How long a caller waits for room while nothing moves.
    timeout: Duration,
    /// Spares each call the lock.
    is_full: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    operations: usize,
    bytes: usize,
    /// What callers wait for, while a limit is reached.
    room: Option<Arc<Completion>>,
    /// The first tick since an operation has last ended or moved.
    still_since: Option<Duration>,
}

/// Counts one operation as detached, until this is dropped.
pub struct Charge {
    detached: Arc<Detached>,
    bytes: usize,
}

impl Detached {
    pub fn new(who: String, timeout: Duration) -> Self {
        Self { who, timeout, is_full: false.into(), state: Mutex::default() }
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut state = self.state.lock();
        state.operations += 1;
        state.bytes += bytes;
        if state.is_full() {
            state.room.get_or_insert_with(|| Completion::new(()));
            self.is_full.store(true, Relaxed);
        }
        Charge { detached: self.clone(), bytes }
    }

    pub fn is_full(&self) -> bool {
        self.is_full.load(Relaxed)
    }

    /// What to wait for. `None` if there is room.
    pub fn room(&self) -> Option<Arc<Completion>> {
        self.state.lock().room.clone()
    }

    /// Must be called at each tick. Returns the job's failure, if a caller has waited too long for room.
    pub fn check(&self, is_moving: bool, now: Duration) -> Option<Error> {
        let Self { who, timeout, .. } = self;
        let mut state = self.state.lock();
        if is_moving || state.room.is_none() {
            state.still_since = None;
            return None;
        }
        if now - *state.still_since.get_or_insert(now) < *timeout
            || state.room.as_ref()?.waiters.load(Relaxed) == 0
        {
            return None;
        }
        let limit = match state.operations >= MOST_OPERATIONS {
            true => format!("{MOST_OPERATIONS} operations"),
            false => format!("{} GiB of buffers", MOST_BYTES >> 30),
        };
        Some(error!(
            Stalled,
            "{who} is too far ahead of the other ranks: it has reached the limit of {limit} in flight \
             that nobody waits for, and none has ended for {timeout:?} (RINGFUSE_STALL_TIMEOUT). Wait \
             for a handle now and then"
        ))
    }
}

impl State {
    fn is_full(&self) -> bool {
        self.operations >= MOST_OPERATIONS || self.bytes > MOST_BYTES
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut state = self.detached.state.lock();
        state.operations -= 1;
        state.bytes -= self.bytes;
        state.still_since = None;
        if !state.is_full()
            && let Some(room) = state.room.take()
        {
            self.detached.is_full.store(false, Relaxed);
            room.complete(Ok(Reply::DONE));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_standstill_with_a_waiting_caller_fails_the_job() {
        let [start, soon, late] = [0, 9, 10].map(Duration::from_secs);
        let detached = Arc::new(Detached::new("rank 1".into(), late));
        let charge = detached.charge(MOST_BYTES + 1);
        assert!([start, late].iter().all(|&now| detached.check(false, now).is_none()));
        detached.room().unwrap().waiters.fetch_add(1, Relaxed);
        assert!(detached.check(false, soon).is_none());
        let error = detached.check(false, late).unwrap().to_string();
        assert!(error.contains("rank 1 is too far ahead") && error.contains("1 GiB"), "{error}");
        assert!(detached.check(true, late).is_none());
        drop(charge);
        assert!(!detached.is_full() && detached.room().is_none());
    }
}
