//! One operation's device memory, as it passes from the caller's streams to a lane and back.
//!
//! Whatever concerns the caller's streams is done on the caller's thread, because one handle can
//! mean another stream on each thread.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::backend::Output;
use crate::device::{Event, KeepContext, Span, Stream};
use crate::error::Result;

pub(crate) struct Handover {
    pub(super) inputs: SmallVec<[u64; 1]>,
    /// The caller's streams, each with the point at which the inputs are ready.
    ready: SmallVec<[(Stream, Event); 1]>,
    /// The stream that uses the memory, from before it first does.
    lane: OnceLock<Stream>,
    /// When the results are there, and those that are not in place. Taken once.
    launched: Mutex<Option<(Arc<Event>, Vec<Output>)>>,
}

impl Handover {
    pub(super) fn new(spans: &[Span]) -> Result<Self> {
        let _context = KeepContext::new();
        let mut ready = SmallVec::<[(Stream, Event); 1]>::new();
        for Span { stream, .. } in spans {
            if ready.iter().all(|(known, _)| known != stream) {
                ready.push((stream.clone(), stream.mark()?));
            }
        }
        let inputs = spans.iter().map(|span| span.address).collect();
        Ok(Self { inputs, ready, lane: OnceLock::new(), launched: Mutex::new(None) })
    }

    pub fn device(&self) -> usize {
        self.ready[0].0.device()
    }

    /// To be held while the operation's buffers may be dropped on the caller's thread.
    pub fn keep_context(&self) -> impl Sized + use<> {
        KeepContext::new()
    }

    /// Makes `lane` wait for the inputs.
    pub(super) fn acquire(&self, lane: &Stream) -> Result<()> {
        self.lane.get_or_init(|| lane.clone());
        self.ready.iter().try_for_each(|(_, ready)| lane.wait(ready))
    }

    pub(super) fn release(&self, done: Arc<Event>, outputs: Vec<Output>) {
        *self.launched.lock() = Some((done, outputs));
    }

    /// For an operation that is done. Empty if the caller has taken them already.
    pub fn take_outputs(&self) -> Vec<Output> {
        let _context = KeepContext::new();
        self.launched.lock().take().map(|(_, outputs)| outputs).unwrap_or_default()
    }

    /// Makes the caller's streams wait for the results. `None` if there is no launch to wait for:
    /// the operation has ended, or its streams cannot be ordered and the caller must wait for that.
    pub fn order_after_launch(&self) -> Option<Vec<Output>> {
        let _context = KeepContext::new();
        let mut launched = self.launched.lock();
        self.order_after(&launched.as_ref()?.0).ok()?;
        launched.take().map(|(_, outputs)| outputs)
    }

    /// After a failure the lane may still hold kernels on this memory. What the caller does with
    /// it next, such as freeing it, must come behind those.
    pub fn order_after_failure(&self) {
        let _context = KeepContext::new();
        if let Some(lane) = self.lane.get() {
            // If this fails the context is broken, and runs no more kernels.
            let _ = lane.mark().and_then(|end| self.order_after(&end));
        }
    }

    fn order_after(&self, event: &Event) -> Result<()> {
        self.ready.iter().try_for_each(|(stream, _)| stream.wait(event))
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        let _context = KeepContext::new();
        self.ready.clear();
        self.lane.take();
        self.launched.get_mut().take();
    }
}
