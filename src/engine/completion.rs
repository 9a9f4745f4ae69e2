//! The place where the engine leaves an operation's result for its caller.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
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
    done: AtomicBool,
    /// How many callers are waiting for the result.
    pub(super) waiters: AtomicU32,
    state: Mutex<State>,
    changed: Condvar,
    pub payload: P,
}

#[derive(Default)]
struct State {
    result: Option<Result<Reply>>,
    waker: Option<Waker>,
    /// The operation's own timeout, and the time at which the engine first saw that.
    timeout: Option<(Duration, Option<Duration>)>,
    on_end: Option<OnFinish>,
}

pub(super) type OnFinish = Box<dyn FnOnce(&Result<Reply>) + Send>;

impl<P> Completion<P> {
    pub fn new(payload: P) -> Arc<Self> {
        Arc::new(Self {
            done: AtomicBool::new(false),
            waiters: AtomicU32::new(0),
            state: Mutex::default(),
            changed: Condvar::new(),
            payload,
        })
    }
}

impl<P: ?Sized> Completion<P> {
    /// Once this is true, the engine has made its last use of the operation's buffers.
    pub fn is_done(&self) -> bool {
        self.done.load(Acquire)
    }

    /// Takes the result. `None` before the operation is done, and after the result has been taken.
    pub fn take(&self) -> Option<Result<Reply>> {
        self.state.lock().result.take()
    }

    /// The error in which the operation has ended, unless the result has been taken.
    pub fn error(&self) -> Option<Error> {
        self.state.lock().result.as_ref()?.as_ref().err().cloned()
    }

    /// Like [`take`](Self::take), and has `waker` woken when there is a result.
    pub fn take_or_register(&self, waker: &Waker) -> Option<Result<Reply>> {
        let mut state = self.state.lock();
        state.waker = Some(waker.clone());
        state.result.take()
    }

    /// Has `waker` woken once the operation is done, which may be at once. It replaces any earlier waker.
    pub fn register(&self, waker: Waker) {
        let mut state = self.state.lock();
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
        let mut state = self.state.lock();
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

    /// Gives the operation so long from now to end, in place of any earlier timeout.
    pub fn set_timeout(&self, timeout: Duration) {
        self.state.lock().timeout = Some((timeout, None));
    }

    /// The operation's timeout, if that has run out. It counts from the first call of this method, on the
    /// engine's clock, which stands still while the job is suspended.
    pub fn expired_timeout(&self, now: Duration) -> Option<Duration> {
        let mut state = self.state.lock();
        let (timeout, since) = state.timeout.as_mut()?;
        (now - *since.get_or_insert(now) >= *timeout).then_some(*timeout)
    }

    pub fn complete(&self, result: Result<Reply>) {
        let mut state = self.state.lock();
        if let Some(on_end) = state.on_end.take() {
            on_end(&result);
        }
        state.result = Some(result);
        self.done.store(true, Release);
        let waker = state.waker.take();
        drop(state);
        self.changed.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Sleeps until the operation is done or the deadline has passed.
    pub(super) fn park(&self, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        match deadline {
            Some(deadline) => {
                self.changed.wait_while_until(&mut state, |_| !self.is_done(), deadline);
            }
            None => self.changed.wait_while(&mut state, |_| !self.is_done()),
        }
    }
}
