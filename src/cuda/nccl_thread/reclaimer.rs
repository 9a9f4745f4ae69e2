//! Has the NCCL thread free the memory that callers do not get back.
//!
//! On a device with no memory pool, a free waits for the kernels of the device and its peers, and blocks
//! launches meanwhile. In the middle of a launch that is a deadlock. The NCCL thread frees only while
//! the devices are idle.

use std::sync::{Arc, OnceLock, Weak};

use crossbeam::channel::Sender;

use super::messages::ToNcclThread;
use crate::buffer::Reclaimer;
use crate::cuda::device::{ContextGuard, Stream};

/// The reference is weak, because the NCCL thread ends when its channel closes.
#[derive(Default)]
pub(crate) struct IdleReclaimer(pub(super) OnceLock<Weak<Sender<ToNcclThread>>>);

impl IdleReclaimer {
    /// `None` if the stream's device has a memory pool, where a free is only queued on a stream.
    pub fn for_memory_on(self: &Arc<Self>, stream: &Stream) -> Option<Arc<dyn Reclaimer>> {
        (!stream.0.context().has_async_alloc()).then(|| self.clone() as _)
    }
}

impl Reclaimer for IdleReclaimer {
    fn reclaim(&self, owner: Box<dyn Send>) {
        let _context = ContextGuard::new();
        // Before the thread has started, and after it has been stopped, no launch is in the way.
        if let Some(sender) = self.0.get().and_then(Weak::upgrade) {
            let _ = sender.send(ToNcclThread::DropWhenIdle(owner, 0));
        } else {
            drop(owner);
        }
    }
}
