//! Lets work that must not block be written as `async fn`s, without an async runtime.
//!
//! The owner of such a future polls it in a loop. If the future wakes its waker, it has made
//! progress and should be polled again at once. If it does not, it is blocked until a socket
//! becomes ready or a peer notifies this member, so the owner may sleep until one of those happens.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

/// The result of one attempt to advance some work.
pub(crate) enum Step {
    /// Nothing could be done.
    Blocked,
    /// Some of the work was done, and more remains.
    Moved,
    Done,
}

impl Step {
    pub fn new(done: bool, moved: bool) -> Self {
        match (done, moved) {
            (true, _) => Self::Done,
            (false, true) => Self::Moved,
            (false, false) => Self::Blocked,
        }
    }
}

/// Calls `step` until it returns [`Step::Done`]. The future yields after each call, so that a long
/// transfer never keeps the engine from negotiating or from answering its peers.
pub(crate) fn drive<E>(
    mut step: impl FnMut() -> Result<Step, E>,
) -> impl Future<Output = Result<(), E>> {
    poll_fn(move |context| match step()? {
        Step::Done => Poll::Ready(Ok(())),
        Step::Blocked => Poll::Pending,
        Step::Moved => {
            context.waker().wake_by_ref();
            Poll::Pending
        }
    })
}

/// Lets the engine do its other work once, between two parts of a long computation.
pub(crate) async fn yield_now() {
    let mut has_yielded = false;
    let step = || Ok::<_, Infallible>(Step::new(std::mem::replace(&mut has_yielded, true), true));
    let Ok(()) = drive(step).await;
}

/// The result of polling a future once.
pub(crate) enum Polled<T> {
    /// The future could do nothing.
    Blocked,
    /// The future has made progress, and should be polled again at once.
    Moved,
    Ready(T),
}

/// Polls futures, and tells whether they have made progress.
pub(crate) struct FuturePoller {
    moved: Arc<Moved>,
    waker: Waker,
}

/// A waker that only records that it was woken.
struct Moved(AtomicBool);

impl Wake for Moved {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl FuturePoller {
    pub fn new() -> Self {
        let moved = Arc::new(Moved(AtomicBool::new(false)));
        Self { waker: moved.clone().into(), moved }
    }

    /// Calls `work` with a context, and returns its result and whether it has woken that context.
    pub fn run<T>(&self, work: impl FnOnce(&mut Context<'_>) -> T) -> (T, bool) {
        self.moved.0.store(false, Relaxed);
        (work(&mut Context::from_waker(&self.waker)), self.moved.0.load(Relaxed))
    }

    pub fn poll<F: Future + ?Sized>(&self, future: Pin<&mut F>) -> Polled<F::Output> {
        match self.run(|context| future.poll(context)) {
            (Poll::Ready(output), _) => Polled::Ready(output),
            (Poll::Pending, true) => Polled::Moved,
            (Poll::Pending, false) => Polled::Blocked,
        }
    }
}
