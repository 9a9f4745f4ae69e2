//! Runs the futures of start-up on the calling thread, and gives them deadlines.
//!
//! There are no timers. A future that waits for a time just reads the clock whenever it is polled.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::sys::Poller;
use crate::transport::{FuturePoller, Polled};

/// Polls `future` until it is ready: whenever a socket has an event, and at intervals in between so
/// that deadlines are noticed. The interval grows from 1 ms to 50 ms, because most jobs start
/// within milliseconds.
pub(crate) fn block_on<T>(poller: &Poller, future: impl Future<Output = T>) -> io::Result<T> {
    let mut future = pin!(future);
    let progress = FuturePoller::new();
    let start = Instant::now();
    loop {
        let wait = (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50));
        match progress.poll(future.as_mut()) {
            Polled::Ready(output) => return Ok(output),
            Polled::Moved => poller.poll(Duration::ZERO)?,
            Polled::Blocked => poller.poll(wait)?,
        };
    }
}

/// Returns the future's output, unless `interrupt` returns a reason to stop before that.
pub(crate) async fn unless<T, I>(
    future: impl Future<Output = T>,
    mut interrupt: impl FnMut() -> Option<I>,
) -> Result<T, I> {
    let mut future = pin!(future);
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Ok(output)),
        Poll::Pending => interrupt().map_or(Poll::Pending, |reason| Poll::Ready(Err(reason))),
    })
    .await
}

/// The moment at which a wait ends. It is `None` for a wait that never ends.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(wait: Duration) -> Self {
        Self(Instant::now().checked_add(wait))
    }

    pub fn remaining(self) -> Duration {
        self.0.map_or(Duration::MAX, |moment| moment.saturating_duration_since(Instant::now()))
    }

    pub fn has_passed(self) -> bool {
        self.remaining().is_zero()
    }

    /// Returns the future's output, or `None` if the deadline passes first.
    pub async fn bound<T>(self, future: impl Future<Output = T>) -> Option<T> {
        unless(future, || self.has_passed().then_some(())).await.ok()
    }
}

pub(crate) async fn until(condition: impl Fn() -> bool) {
    poll_fn(|_| if condition() { Poll::Ready(()) } else { Poll::Pending }).await;
}

pub(crate) async fn sleep(time: Duration) {
    Deadline::after(time).bound(std::future::pending::<()>()).await;
}
