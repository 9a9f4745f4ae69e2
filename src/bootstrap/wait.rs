//! Running start-up's futures on the calling thread, with deadlines.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::linux::Poller;
use crate::transport::Progress;

/// Polls `future` whenever a socket has news, and in between often enough for the deadlines
/// below: soon at first, since most jobs start within milliseconds, and then less often.
pub(crate) fn block_on<T>(poller: &Poller, future: impl Future<Output = T>) -> io::Result<T> {
    let (mut future, progress, start) = (pin!(future), Progress::new(), Instant::now());
    loop {
        let nap = (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50));
        match progress.poll(future.as_mut()) {
            Ok(output) => return Ok(output),
            Err(moved) => poller.poll(if moved { Duration::ZERO } else { nap })?,
        };
    }
}

/// The future's output, or what `interrupt` finds first.
pub(super) async fn unless<T, I>(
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

/// A moment that may be never.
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

    /// The future's output, if it comes in time.
    pub async fn bound<T>(self, future: impl Future<Output = T>) -> Option<T> {
        unless(future, || self.has_passed().then_some(())).await.ok()
    }
}

pub(super) async fn sleep(time: Duration) {
    Deadline::after(time).bound(std::future::pending::<()>()).await;
}
