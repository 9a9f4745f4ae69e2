//! An operation on its way through the engine, from its submission to its result.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use proto::{Rank, RankSet};

use super::completion::OnFinish;
use super::{Completion, DeviceLaunch, Reply};
use crate::collective::HostTensors;
use crate::error::Result;
use crate::sys::SharedBlock;

/// An operation that all ranks have submitted may outlast its timeout, unless nothing moves for this long.
pub(crate) const STUCK_AFTER: Duration = Duration::from_secs(1);

/// The default is a call that was refused. It takes its round, but nobody waits for it.
#[derive(Default)]
pub(crate) struct Operation {
    /// The tensors, if they are in host memory.
    pub tensors: HostTensors,
    /// The tensors, if they are on a device.
    pub launch: Option<DeviceLaunch>,
    pub completion: Option<Arc<Completion>>,
    pub rank_in_set: RankInSet,
    /// A step moves thousands of operations about, so what few of them need lies apart.
    pub extras: Option<Box<Extras>>,
}

/// The caller's rank within its process set, and the size of that set.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct RankInSet {
    rank: u32,
    pub(super) size: u32,
}

impl RankInSet {
    #[inline]
    pub fn of(rank: Rank, set: &RankSet) -> Self {
        Self { rank: set.position(rank) as u32, size: set.len() as u32 }
    }
}

#[derive(Default)]
pub(crate) struct Extras {
    /// Runs just before the caller can see the result, even if the caller has dropped its handle.
    pub on_finish: Option<OnFinish>,
    /// The shared buffers whose offsets the request gives to the other ranks, each with the addresses to
    /// which those may write.
    pub exposed: Vec<(Arc<SharedBlock>, Range<usize>)>,
}

impl Extras {
    pub fn on_finish(on_finish: impl FnOnce(&Result<Reply>) + Send + 'static) -> Option<Box<Self>> {
        Some(Box::new(Self { on_finish: Some(Box::new(on_finish)), ..Self::default() }))
    }
}

impl Operation {
    /// Takes the shared buffers away from peers that may still use them after the job has failed.
    ///
    /// # Safety
    ///
    /// No batch of this member may be running the operation.
    #[allow(unsafe_code)]
    pub(super) unsafe fn quarantine(&self) {
        for (block, written) in self.extras.iter().flat_map(|extras| &extras.exposed) {
            // SAFETY: those bytes are still lent to the engine, so only a batch could be using them.
            unsafe { block.quarantine(written.clone()) };
        }
    }

    /// Whether the request has told the other ranks where the tensors lie in shared buffers.
    pub(super) fn is_exposed(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| !extras.exposed.is_empty())
    }

    /// Whether a caller is waiting for the operation, or for its launch on a device.
    pub(super) fn is_awaited(&self) -> bool {
        self.launch.as_ref().is_some_and(|launch| launch.waiters.load(Relaxed) > 0)
            || self.completion.as_ref().is_some_and(|done| done.waiters.load(Relaxed) > 0)
    }

    /// Like [`is_awaited`](Self::is_awaited), but a task that has polled the handle counts too.
    pub(super) fn is_wanted(&self) -> bool {
        self.is_awaited() || self.completion.as_ref().is_some_and(|done| done.has_waker())
    }

    /// Whether a thread or a task cannot go on without the operation.
    pub(super) fn holds_up_caller(&self) -> bool {
        self.is_awaited() || self.completion.as_ref().is_some_and(|done| done.has_task())
    }

    /// The timeout that the caller has given the operation, if that has run out.
    pub fn expired_timeout(&self, now: Duration) -> Option<Duration> {
        self.completion.as_ref()?.expired_timeout(now)
    }

    /// Releases a caller that waits only until the operation has been queued on its device.
    pub fn announce_launch(&self) {
        if let Some(launch) = &self.launch {
            launch.complete(Ok(Reply::DONE));
        }
    }

    #[inline]
    pub fn finish(self, result: Result<Reply>) {
        if let Some(launch) = &self.launch {
            launch.payload.note_end();
            self.announce_launch();
        }
        let Self { tensors, completion, extras, .. } = self;
        drop(tensors);
        if let Some(on_finish) = extras.and_then(|extras| extras.on_finish) {
            on_finish(&result);
        }
        if let Some(completion) = completion {
            completion.complete(result);
        }
    }
}
