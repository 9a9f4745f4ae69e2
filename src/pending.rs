//! The handle of an asynchronous operation.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::engine::{Completion, Driver, Launch, Reply};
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
    submitted: Submitted,
    /// `None` once the result has been taken. It is told whether a device is still at work.
    finish: Option<Finish<T, B>>,
}

type Finish<T, B> = Box<dyn FnOnce(Reply, B, bool) -> T + Send + Sync>;

/// What a caller keeps of an operation until it has the result.
#[derive(Default)]
pub(crate) struct Submitted {
    pub hold: Option<Hold>,
    pub launch: Option<Launch>,
}

impl Submitted {
    pub fn end(self, result: Result<Reply>) -> Result<Reply> {
        drop(self.hold);
        if let (Err(_), Some(launch)) = (&result, self.launch) {
            launch.payload.order_after_failure();
        }
        result
    }
}

impl<T, B> Pending<T, B> {
    /// `touch` has the buffers note a use on their streams, for cudarc's own ordering of streams.
    pub(crate) fn new(
        completion: Arc<Completion<Mutex<Option<B>>>>,
        driver: Arc<Driver>,
        submitted: Submitted,
        touch: impl FnOnce(&mut B) + Send + Sync + 'static,
        finish: impl FnOnce(Reply, B) -> T + Send + Sync + 'static,
    ) -> Self {
        let finish = |reply, mut buffer: B, is_in_flight| {
            if is_in_flight {
                touch(&mut buffer);
            }
            finish(reply, buffer)
        };
        Self { completion, driver, submitted, finish: Some(Box::new(finish)) }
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
        self.conclude(self.completion.take().expect("a handle gives its result once"), false)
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

    /// For one that was submitted [quietly](Driver::quietly) to `driver`.
    pub(crate) fn drive(&self, driver: &Arc<Driver>, timeout: Duration) {
        if self.is_done() || !Arc::ptr_eq(driver, &self.driver) {
            driver.nudge();
        }
        self.driver.wait(&self.completion, Instant::now().checked_add(timeout));
    }

    /// Ends the handle as soon as the operation is on a device's stream.
    #[cfg(feature = "cuda")]
    pub(crate) fn wait_for_launch(mut self) -> Result<T> {
        if let Some(launch) = &self.submitted.launch {
            self.driver.wait(launch, None);
            if self.driver.failure().is_none()
                && let Some(outputs) = launch.payload.order_after_launch()
            {
                return self
                    .conclude(Ok(Reply::Outputs(outputs)), true)
                    .map_err(|(error, _)| error);
            }
        }
        self.wait()
    }

    /// Only for an operation that is done, or for which the buffer's streams wait: before that, the
    /// engine may be using the buffer.
    fn conclude(&mut self, result: Result<Reply>, is_in_flight: bool) -> Result<T, (Error, B)> {
        let _context = self.submitted.launch.as_ref().map(|launch| launch.payload.keep_context());
        let result = std::mem::take(&mut self.submitted).end(result);
        let (finish, buffer) = self
            .finish
            .take()
            .zip(self.completion.payload.lock().take())
            .expect("there is one result");
        match result {
            Ok(reply) => Ok(finish(reply, buffer, is_in_flight)),
            Err(error) => Err((error, buffer)),
        }
    }
}

impl<T, B> Future for Pending<T, B> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        assert!(self.finish.is_some(), "a handle gives its result once");
        if self.driver.check_process().is_err() {
            self.driver.wait(&self.completion, None);
        }
        match self.completion.take_or_register(context.waker()) {
            Some(result) => Poll::Ready(self.conclude(result, false).map_err(|(error, _)| error)),
            None => Poll::Pending,
        }
    }
}

impl<T, B> fmt::Debug for Pending<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("done", &self.is_done()).finish_non_exhaustive()
    }
}
