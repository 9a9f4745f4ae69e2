//! An operation on its way through the engine, and the place where its result is left.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::Waker;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::backend::gpu::Handover;
use crate::backend::{Operands, Output};
use crate::error::Result;
use crate::linux::Block;
use crate::protocol::SetId;

pub(crate) enum Reply {
    /// Empty for a barrier, and for operations that work in place.
    Outputs(Vec<Output>),
    Joined {
        last: usize,
    },
    SetMade(SetId),
}

/// Shared by the engine and the caller. `P` is what must stay alive until the operation has ended,
/// whatever becomes of its handle: the buffers of an asynchronous call.
pub(crate) struct Completion<P: ?Sized = dyn Send + Sync> {
    done: AtomicBool,
    /// How many callers are blocked on it.
    pub(super) waiters: AtomicU32,
    state: Mutex<State>,
    changed: Condvar,
    pub payload: P,
}

#[derive(Default)]
struct State {
    result: Option<Result<Reply>>,
    waker: Option<Waker>,
}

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

    /// The result, once. `None` before the operation is done.
    pub fn take(&self) -> Option<Result<Reply>> {
        self.state.lock().result.take()
    }

    /// Like [`take`](Self::take), and has `waker` woken when there is a result.
    pub fn take_or_register(&self, waker: &Waker) -> Option<Result<Reply>> {
        let mut state = self.state.lock();
        state.waker = Some(waker.clone());
        state.result.take()
    }

    pub fn complete(&self, result: Result<Reply>) {
        let mut state = self.state.lock();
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

type Effect = Box<dyn FnOnce(&Result<Reply>) + Send>;

/// Done when an operation on a device is on its stream, or has ended without getting there.
pub(crate) type Launch = Arc<Completion<Arc<Handover>>>;

pub(crate) struct Operation {
    pub(super) operands: Operands,
    pub(super) launch: Option<Launch>,
    /// `None` for a refused call, which takes its turn while nobody waits for it.
    completion: Option<Arc<Completion>>,
    effect: Option<Effect>,
    /// Shared buffers whose addresses the request gives away.
    exposed: Vec<Arc<Block>>,
}

impl Operation {
    pub fn new(operands: Operands, launch: Option<Launch>, completion: Arc<Completion>) -> Self {
        Self { operands, launch, completion: Some(completion), effect: None, exposed: Vec::new() }
    }

    pub fn refused() -> Self {
        let (operands, launch, completion, effect, exposed) = Default::default();
        Self { operands, launch, completion, effect, exposed }
    }

    /// Has `effect` run just before the caller can see the result, even if the handle is gone.
    pub fn with_effect(self, effect: impl FnOnce(&Result<Reply>) + Send + 'static) -> Self {
        Self { effect: Some(Box::new(effect)), ..self }
    }

    pub fn exposing(self, exposed: Vec<Arc<Block>>) -> Self {
        Self { exposed, ..self }
    }

    /// Takes the buffers away from peers that may still write to them, after the job has failed.
    ///
    /// # Safety
    ///
    /// No batch of this member may be running the operation.
    #[allow(unsafe_code)]
    pub(super) unsafe fn withdraw(&self) {
        // SAFETY: the buffers are still lent, so only a batch could be using them.
        self.exposed.iter().for_each(|block| unsafe { block.set_aside() });
    }

    pub(super) fn is_awaited(&self) -> bool {
        let is_launch_awaited =
            self.launch.as_ref().is_some_and(|launch| launch.waiters.load(Relaxed) > 0);
        is_launch_awaited
            || self.completion.as_ref().is_some_and(|done| done.waiters.load(Relaxed) > 0)
    }

    pub(super) fn announce_launch(&self) {
        if let Some(launch) = &self.launch {
            launch.complete(Ok(Reply::Outputs(Vec::new())));
        }
    }

    /// Its buffers and results, whatever becomes of it and its handle.
    #[cfg(feature = "cuda")]
    pub(super) fn keep_alive(&self) -> impl Send + use<> {
        (self.completion.clone(), self.launch.clone())
    }

    pub(super) fn finish(self, result: Result<Reply>) {
        self.announce_launch();
        let Self { operands, completion, effect, exposed, .. } = self;
        drop((operands, exposed));
        if let Some(effect) = effect {
            effect(&result);
        }
        if let Some(completion) = completion {
            completion.complete(result);
        }
    }
}
