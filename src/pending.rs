//! The handle of an asynchronous operation.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::engine::{Completion, Driver, Reply};
use crate::error::{Error, Result};
use crate::names::Hold;

/// An operation in flight, which ends in a `T`. It owns `B`, the buffer that was submitted.
///
/// The operation makes progress whether or not anyone waits. Wait for it with
/// [`wait`](Self::wait), or `.await` it on any executor.
///
/// While the handle exists, its name cannot be submitted again. Dropping it detaches the operation
/// and never cancels it: the other ranks still get their result, and the next submission of the
/// name queues behind it.
///
/// ```
/// use ringfuse::ReduceOp;
///
/// ringfuse::launch(2, |comm| {
///     let pending = comm.allreduce_async("gradient", vec![1.0_f32; 1000], ReduceOp::Sum);
///     // ... compute the next gradient meanwhile ...
///     assert_eq!(pending.wait()?, vec![2.0; 1000]);
///     Ok::<_, ringfuse::Error>(())
/// })?;
/// # Ok::<_, ringfuse::Error>(())
/// ```
#[must_use = "the operation runs anyway, but its result and its error are lost"]
pub struct Pending<T, B = T> {
    completion: Arc<Completion<Mutex<Option<B>>>>,
    driver: Arc<Driver>,
    hold: Option<Hold>,
    /// `None` once the result has been taken.
    finish: Option<Box<dyn FnOnce(Reply, B) -> T + Send + Sync>>,
}

impl<T, B> Pending<T, B> {
    pub(crate) fn new(
        completion: Arc<Completion<Mutex<Option<B>>>>,
        driver: Arc<Driver>,
        hold: Option<Hold>,
        finish: impl FnOnce(Reply, B) -> T + Send + Sync + 'static,
    ) -> Self {
        Self { completion, driver, hold, finish: Some(Box::new(finish)) }
    }

    /// Whether waiting would return at once.
    pub fn is_done(&self) -> bool {
        self.completion.is_done()
    }

    /// Blocks until the operation has ended.
    pub fn wait(self) -> Result<T> {
        self.wait_or_recover().map_err(|(error, _)| error)
    }

    /// Like [`wait`](Self::wait), but gives the buffer back with an error.
    ///
    /// After an error that fails only this operation, the buffer is unchanged. After one that ends
    /// the job, an allreduce or a broadcast may have overwritten any part of it.
    pub fn wait_or_recover(mut self) -> Result<T, (Error, B)> {
        self.driver.wait(&self.completion, None);
        self.conclude(self.completion.take().expect("a handle gives its result once"))
    }

    /// Blocks for at most `timeout`. If that runs out, returns the handle, still pending.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let comm = ringfuse::init()?;
    /// let mut pending = comm.barrier_async();
    /// loop {
    ///     match pending.wait_timeout(Duration::from_secs(1)) {
    ///         Ok(result) => break result?,
    ///         Err(still_pending) => pending = still_pending,
    ///     }
    /// }
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn wait_timeout(self, timeout: Duration) -> Result<Result<T>, Self> {
        self.driver.wait(&self.completion, Instant::now().checked_add(timeout));
        if self.is_done() { Ok(self.wait()) } else { Err(self) }
    }

    /// Only for an operation that is done: before that, the engine may be using the buffer.
    fn conclude(&mut self, result: Result<Reply>) -> Result<T, (Error, B)> {
        self.hold = None;
        let (finish, buffer) = self
            .finish
            .take()
            .zip(self.completion.payload.lock().take())
            .expect("there is one result");
        match result {
            Ok(reply) => Ok(finish(reply, buffer)),
            Err(error) => Err((error, buffer)),
        }
    }
}

impl<T, B> Future for Pending<T, B> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        assert!(self.finish.is_some(), "a handle gives its result once");
        match self.completion.take_or_register(context.waker()) {
            Some(result) => Poll::Ready(self.conclude(result).map_err(|(error, _)| error)),
            None => Poll::Pending,
        }
    }
}

impl<T, B> fmt::Debug for Pending<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("done", &self.is_done()).finish_non_exhaustive()
    }
}
