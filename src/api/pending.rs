//! The handle of an asynchronous operation.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use proto::Rank;

use super::names::NameGuard;
use crate::buffer::Owned;
use crate::engine::{Completion, DeviceLaunch, Driver, Recycled, Reply, is_in_callback};
use crate::error::{Error, Result};

/// The handle of an operation that is in flight. The result is a `T`, and `B` is the buffer that was
/// submitted, which the operation owns meanwhile.
///
/// The operation makes progress whether or not anyone waits. Wait for it with
/// [`wait`](Self::wait), or `.await` it on any executor. A call that follows a [plan](crate::Config::plans)
/// starts together with the calls that the plan puts beside it, or else as soon as the rank waits or polls.
///
/// While the handle exists, the operation's name cannot be submitted again. Dropping the handle never
/// cancels the operation. The other ranks still get their result, and the next submission of the name
/// queues behind the operation. The operation's error is dropped too, unless it is a send or writes to
/// [`Foreign`](crate::Foreign) memory. Then [`close`](crate::Communicator::close) returns the error.
///
/// A process may have 65,536 operations in flight whose handles it has dropped, with 1 GiB of buffers.
/// At either limit, an asynchronous call blocks until there is room. If none of those operations moves
/// for the [stall timeout](crate::Config::stall_timeout), the job fails.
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
#[doc(alias = "Work", alias = "Request", alias = "Handle")]
pub struct Pending<T, B = T> {
    completion: Recycled<Owned<B>>,
    driver: Arc<Driver>,
    guards: CallGuards,
    if_dropped: IfDropped,
    /// `None` once the result has been taken.
    finish: Option<Finish<T, B>>,
}

/// Makes the result. The last argument says whether a device is still working on the buffer.
type Finish<T, B> = Box<dyn FnOnce(Reply, Owned<B>, bool) -> T + Send + Sync>;

/// What the engine must know of an operation whose handle is dropped before it has given its result.
#[derive(Clone, Copy)]
pub(super) struct IfDropped {
    /// The caller's rank in the job. A `Rank` would make every handle larger.
    pub rank: u16,
    /// The size of the buffers that the operation owns. It saturates far above the limit on such bytes.
    pub bytes: u32,
    /// Whether the program can rely on the operation's effect without its handle.
    pub error_matters: bool,
}

impl IfDropped {
    /// For an operation that has no buffers, and whose error concerns only its handle.
    pub fn of(rank: Rank) -> Self {
        Self {
            rank: rank.try_into().expect("a job has at most 65,536 ranks"),
            bytes: 0,
            error_matters: false,
        }
    }
}

/// What a caller keeps of an operation until it has the result.
#[derive(Default)]
pub(crate) struct CallGuards {
    pub name: Option<NameGuard>,
    pub launch: Option<DeviceLaunch>,
}

impl CallGuards {
    /// Frees the name, and orders the streams behind what is left on the device. That is so after an error,
    /// and for an operation that has been captured in a graph.
    pub fn end(self, result: Result<Reply>) -> Result<Reply> {
        drop(self.name);
        let Some(launch) = self.launch else { return result };
        let ordered = result.and_then(|reply| launch.payload.order_after_launch().map(|()| reply));
        ordered.inspect_err(|_| launch.payload.order_after_failure())
    }
}

impl<T, B> Pending<T, B> {
    /// If the submission has failed, the handle is done at once with that error.
    pub(super) fn new(
        completion: Recycled<Owned<B>>,
        driver: Arc<Driver>,
        guards: Result<CallGuards>,
        if_dropped: IfDropped,
        finish: impl FnOnce(Reply, Owned<B>, bool) -> T + Send + Sync + 'static,
    ) -> Self {
        let guards = guards.unwrap_or_else(|error| {
            completion.complete(Err(error));
            CallGuards::default()
        });
        Self { completion, driver, guards, if_dropped, finish: Some(Box::new(finish)) }
    }

    /// Whether waiting would return at once.
    #[doc(alias = "poll", alias = "test")]
    pub fn is_done(&self) -> bool {
        self.driver.end_bursts(self.rank());
        self.has_ended()
    }

    /// Unlike [`is_done`](Self::is_done), this does not count as the program's wish for a result.
    pub(super) fn has_ended(&self) -> bool {
        self.driver.is_over(&self.completion)
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.completion.is_done() && self.completion.error().is_none()
    }

    fn rank(&self) -> Rank {
        self.if_dropped.rank.into()
    }

    /// Blocks until the operation has ended.
    #[doc(alias = "synchronize")]
    pub fn wait(self) -> Result<T> {
        self.wait_for_end().map_err(|(error, _)| error)
    }

    /// Like [`wait`](Self::wait), but gives the buffer back with an error.
    ///
    /// After an error that fails only this operation, the buffer is unchanged. After an error that
    /// ends the job, any part of a buffer that takes a result may have been overwritten.
    pub fn wait_or_recover(self) -> Result<T, (Error, B)> {
        self.wait_for_end().map_err(|(error, buffer)| (error, buffer.into_inner()))
    }

    fn wait_for_end(mut self) -> Result<T, (Error, Owned<B>)> {
        // The thread is inside the engine, so it would wait for itself. The engine catches the panic.
        assert!(
            self.has_ended() || !is_in_callback(),
            "a waker or a destructor that ringfuse runs cannot wait for an operation"
        );
        self.driver.wait(self.rank(), &self.completion, None);
        self.take_ended()
    }

    /// Takes the result of an operation that [has ended](Self::has_ended).
    pub(super) fn take_ended(&mut self) -> Result<T, (Error, Owned<B>)> {
        let take = |()| self.completion.take().expect("a handle gives its result once");
        self.take_result(self.driver.check_process().and_then(take), false)
    }

    /// Blocks for at most `timeout`. If the operation has not ended by then, this returns the handle,
    /// which is still pending.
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
        self.wait_until_done(timeout);
        if self.has_ended() { Ok(self.wait()) } else { Err(self) }
    }

    /// Blocks until the operation is done, or for at most `timeout`.
    pub(super) fn wait_until_done(&self, timeout: Duration) {
        self.driver.wait(self.rank(), &self.completion, Instant::now().checked_add(timeout));
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn device_operands(&self) -> Option<&Arc<dyn crate::engine::DeviceOperands>> {
        self.guards.launch.as_ref().map(|launch| &launch.payload)
    }

    /// Takes the result as soon as the operation is on a device's stream. Unless this `orders_streams`,
    /// the caller must see to it that nothing uses or frees the buffers before the operation's end.
    pub(crate) fn wait_for_launch(mut self, orders_streams: bool) -> Result<T> {
        if let Some(launch) = &self.guards.launch {
            self.driver.launch_ahead(self.rank(), launch);
            self.driver.wait(self.rank(), launch, None);
            if self.driver.failure().is_none()
                && (!orders_streams || launch.payload.order_after_launch().is_ok())
                && let Some(outputs) = launch.payload.take_launched()
            {
                let _context = launch.payload.keep_context();
                let _launch = self.guards.launch.take();
                return self
                    .take_result(Ok(Reply::Outputs(outputs)), true)
                    .map_err(|(error, _)| error);
            }
        }
        self.wait()
    }

    /// The operation must be done, or else the buffer's streams must be waiting for it. Before that, the
    /// engine may be using the buffer.
    fn take_result(
        &mut self,
        result: Result<Reply>,
        is_in_flight: bool,
    ) -> Result<T, (Error, Owned<B>)> {
        if self.driver.check_process().is_err() {
            // A forked child has neither the device's context nor the use of its locks.
            std::mem::forget(self.guards.launch.take());
        }
        let _context = self.guards.launch.as_ref().map(|launch| launch.payload.keep_context());
        let result = std::mem::take(&mut self.guards).end(result);
        let (finish, buffer) =
            self.finish.take().zip(self.completion.payload().take()).expect("there is one result");
        match result {
            Ok(reply) => Ok(finish(reply, buffer, is_in_flight)),
            Err(error) => {
                self.driver.unreported().note_reported(&error);
                Err((error, buffer))
            }
        }
    }
}

impl<T, B> Drop for Pending<T, B> {
    fn drop(&mut self) {
        if self.finish.is_some() {
            let IfDropped { rank, bytes, error_matters } = self.if_dropped;
            self.driver.detach(rank.into(), &self.completion, bytes as usize, error_matters);
        }
    }
}

impl<T, B: Send + 'static> Pending<T, B> {
    pub(super) fn progress_to_end(&self) -> Progress {
        self.progress(self.completion.share())
    }

    pub(super) fn progress_to_launch(&self) -> Option<Progress> {
        let launch = self.guards.launch.clone()?;
        Some(Progress { launch: Some(launch.clone()), ..self.progress(launch) })
    }

    fn progress(&self, completion: Arc<Completion>) -> Progress {
        Progress { completion, launch: None, driver: self.driver.clone(), rank: self.rank() }
    }
}

/// An operation's way to its end, or to its launch on a device. Any number of threads can wait for
/// that at once, and the result stays with the operation's handle.
#[derive(Clone)]
pub struct Progress {
    completion: Arc<Completion>,
    /// The same completion, if this is the way to the launch.
    launch: Option<DeviceLaunch>,
    driver: Arc<Driver>,
    rank: Rank,
}

impl Progress {
    /// Whether the operation has got there.
    pub fn is_done(&self) -> bool {
        self.driver.is_over(&self.completion)
    }

    /// How the operation has ended, or `None` if it is still running.
    pub fn outcome(&self) -> Option<Result<()>> {
        let outcome = |()| self.completion.error().map_or(Ok(()), Err);
        self.is_done().then(|| self.driver.check_process().and_then(outcome))
    }

    /// Why the operation's job has failed, if it has.
    pub fn failure_of_job(&self) -> Option<Error> {
        self.driver.failure()
    }

    /// On the way to the launch, says that the program cannot go on before it. A call that repeats is then
    /// launched from this thread, without waiting for the other ranks.
    pub fn launch_ahead(&self) {
        self.launch.iter().for_each(|launch| self.driver.launch_ahead(self.rank, launch));
    }

    /// Blocks until [`is_done`](Self::is_done), or for at most `timeout`.
    pub fn wait(&self, timeout: Duration) {
        self.driver.wait(self.rank, &self.completion, Instant::now().checked_add(timeout));
    }

    /// Has `waker` woken once [`is_done`](Self::is_done), in place of any earlier waker. The engine
    /// may do so on its own thread, so the waker must not block.
    pub fn register(&self, waker: Waker) {
        if self.is_done() { waker.wake() } else { self.completion.register(waker) }
    }

    /// On the way to the end, gives the operation so long from now. If it then still waits for some
    /// ranks, every open and later operation of its communicator fails on all ranks with
    /// [`Stalled`](crate::ErrorKind::Stalled). On the job's own communicator, or if data has stopped
    /// moving, the job fails. The job's stall timeout applies too.
    pub fn set_timeout(&self, timeout: Duration) {
        if !self.is_done() {
            self.completion.set_timeout(timeout);
        }
    }
}

impl<T, B> Future for Pending<T, B> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        assert!(self.finish.is_some(), "a handle gives its result once");
        self.driver.end_bursts(self.rank());
        let result = match self.driver.check_process() {
            Ok(()) => self.completion.take_or_register(context.waker()),
            Err(why) => Some(Err(why)),
        };
        match result {
            Some(result) => {
                Poll::Ready(self.take_result(result, false).map_err(|(error, _)| error))
            }
            None => Poll::Pending,
        }
    }
}

impl<T, B> fmt::Debug for Pending<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("done", &self.has_ended()).finish_non_exhaustive()
    }
}
