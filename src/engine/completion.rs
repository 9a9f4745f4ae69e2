//! The place where the engine leaves an operation's result for its caller.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use proto::SetId;

use crate::buffer::Output;
use crate::error::{Error, Result};

/// What an operation that succeeds ends in.
pub(crate) enum Reply {
    /// One output for each tensor whose result has a new shape, or that has been received.
    Outputs(Vec<Output>),
    Joined {
        last: usize,
    },
    Recalled {
        by: usize,
    },
    SetCreated(SetId),
}

impl Reply {
    /// The reply of an operation that has nothing to return.
    pub const DONE: Self = Self::Outputs(Vec::new());

    pub fn into_outputs(self) -> Vec<Output> {
        match self {
            Self::Outputs(outputs) => outputs,
            _ => unreachable!("an operation on tensors ends in outputs"),
        }
    }
}

/// Shared by the engine and the caller. The `payload` stays alive until the operation has ended, even if
/// the caller drops or forgets its handle. An asynchronous call keeps its buffers there.
pub(crate) struct Completion<P: ?Sized = dyn Send + Sync> {
    /// One of the constants below.
    phase: AtomicU8,
    /// How many callers are waiting for the result.
    pub(super) waiters: AtomicU32,
    state: Mutex<State>,
    changed: Condvar,
    pub payload: P,
}

/// The state is empty, so the usual result can be given without its lock.
const OPEN: u8 = 0;
/// Someone has put something into the state, or sleeps on its lock.
const WATCHED: u8 = 1;
/// The result is in the state, unless it has been taken.
const DONE: u8 = 2;
/// The result is [`Reply::DONE`], and the state is still empty.
const DONE_UNWATCHED: u8 = 3;

#[derive(Default)]
struct State {
    result: Option<Result<Reply>>,
    waker: Option<Waker>,
    /// Whether a task has polled the operation as a future.
    is_polled: bool,
    /// The operation's own timeout, and the time at which the engine first saw that.
    timeout: Option<(Duration, Option<Duration>)>,
    on_end: Option<OnFinish>,
}

pub(super) type OnFinish = Box<dyn FnOnce(&Result<Reply>) + Send>;

impl<P> Completion<P> {
    pub fn new(payload: P) -> Arc<Self> {
        Arc::new(Self {
            phase: OPEN.into(),
            waiters: AtomicU32::new(0),
            state: Mutex::default(),
            changed: Condvar::new(),
            payload,
        })
    }

    /// Makes the completion like a new one, except for its payload.
    #[inline]
    pub(super) fn reset(&mut self) {
        if let WATCHED | DONE = std::mem::replace(self.phase.get_mut(), OPEN) {
            *self.state.get_mut() = State::default();
        }
    }
}

impl<P: ?Sized> Completion<P> {
    /// Once this is true, the engine has made its last use of the operation's buffers.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.phase.load(Acquire) >= DONE
    }

    /// Locks the state in order to change it. From then on, the result goes there too.
    fn watch(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if self.phase.compare_exchange(OPEN, WATCHED, Acquire, Acquire) == Err(DONE_UNWATCHED) {
            state.result = Some(Ok(Reply::DONE));
            self.phase.store(DONE, Release);
        }
        state
    }

    /// Takes the result, which only one caller may do, once. `None` before the operation is done.
    #[inline]
    pub fn take(&self) -> Option<Result<Reply>> {
        match self.phase.load(Acquire) {
            DONE_UNWATCHED => Some(Ok(Reply::DONE)),
            _ => self.state.lock().result.take(),
        }
    }

    /// The error in which the operation has ended, unless the result has been taken.
    pub fn error(&self) -> Option<Error> {
        self.state.lock().result.as_ref()?.as_ref().err().cloned()
    }

    /// Like [`take`](Self::take), and has `waker` woken when there is a result.
    pub fn take_or_register(&self, waker: &Waker) -> Option<Result<Reply>> {
        let mut state = self.watch();
        state.waker = Some(waker.clone());
        state.is_polled = true;
        state.result.take()
    }

    /// Has `waker` woken once the operation is done, which may be at once. It replaces any earlier waker.
    pub fn register(&self, waker: Waker) {
        let mut state = self.watch();
        if self.is_done() {
            drop(state);
            waker.wake();
        } else {
            state.waker = Some(waker);
        }
    }

    /// Has `on_end` see the result, at once if that is here, and in place of any earlier such function. It
    /// runs under this completion's lock. A task that has polled the operation is no longer woken.
    pub(super) fn detach(&self, on_end: impl FnOnce(&Result<Reply>) + Send + 'static) {
        let mut state = self.watch();
        let waker = state.waker.take();
        match &state.result {
            Some(result) => on_end(result),
            None => state.on_end = Some(Box::new(on_end)),
        }
        drop((state, waker));
    }

    pub(super) fn has_waker(&self) -> bool {
        self.state.lock().waker.is_some()
    }

    /// Whether a task awaits the operation. A waker that is only [registered](Self::register) is no task.
    pub(super) fn has_task(&self) -> bool {
        let state = self.state.lock();
        state.is_polled && state.waker.is_some()
    }

    /// Gives the operation so long from now to end, in place of any earlier timeout.
    pub fn set_timeout(&self, timeout: Duration) {
        self.watch().timeout = Some((timeout, None));
    }

    /// The operation's timeout, if that has run out. It counts from the first call of this method, on the
    /// engine's clock, which stands still while the job is suspended.
    pub fn expired_timeout(&self, now: Duration) -> Option<Duration> {
        let mut state = self.state.lock();
        let (timeout, since) = state.timeout.as_mut()?;
        (now - *since.get_or_insert(now) >= *timeout).then_some(*timeout)
    }

    #[inline]
    pub fn complete(&self, result: Result<Reply>) {
        let is_plain = matches!(&result, Ok(Reply::Outputs(outputs)) if outputs.is_empty());
        if !is_plain || self.phase.compare_exchange(OPEN, DONE_UNWATCHED, Release, Relaxed).is_err()
        {
            self.complete_under_lock(result);
        }
    }

    fn complete_under_lock(&self, result: Result<Reply>) {
        let mut state = self.state.lock();
        if let Some(on_end) = state.on_end.take() {
            on_end(&result);
        }
        state.result = Some(result);
        self.phase.store(DONE, Release);
        let waker = state.waker.take();
        drop(state);
        self.changed.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Sleeps until the operation is done or the deadline has passed.
    pub(super) fn park(&self, deadline: Option<Instant>) {
        let mut state = self.watch();
        match deadline {
            Some(deadline) => {
                self.changed.wait_while_until(&mut state, |_| !self.is_done(), deadline);
            }
            None => self.changed.wait_while(&mut state, |_| !self.is_done()),
        }
    }
}
