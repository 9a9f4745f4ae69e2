//! How work that cannot block is written as `async fn`s, with no runtime.
//!
//! Whoever owns such a future polls it in a loop. A future that wakes its waker has made progress
//! and wants another poll at once. One that does not is blocked until a socket or a doorbell
//! brings news, so its owner may sleep on those.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

pub(crate) enum Step {
    Blocked,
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

/// Calls `step` until it is done. It yields after each call, so that a long transfer never keeps
/// the engine from negotiating or from answering its peers.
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

/// Polls futures, and tells whether they moved.
pub(crate) struct Progress {
    moved: Arc<Moved>,
    waker: Waker,
}

struct Moved(AtomicBool);

impl Wake for Moved {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Progress {
    pub fn new() -> Self {
        let moved = Arc::new(Moved(AtomicBool::new(false)));
        Self { waker: moved.clone().into(), moved }
    }

    /// The future's output, or else whether it moved.
    pub fn poll<F: Future + ?Sized>(&self, future: Pin<&mut F>) -> Result<F::Output, bool> {
        self.moved.0.store(false, Relaxed);
        match future.poll(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(output) => Ok(output),
            Poll::Pending => Err(self.moved.0.load(Relaxed)),
        }
    }
}
