//! The engine's side of the timeline: passing traces on, and knowing when the last one has come.

use std::sync::Arc;

use parking_lot::Mutex;

use super::executor::Executor;
use super::{Completion, Reply};
use crate::protocol::{Node, Trace};
use crate::timeline::Timeline;

/// Member 0's open timeline. The engine adds to it, and whoever stops it takes it out and waits for
/// the disk.
pub(super) type Slot = Arc<Mutex<Option<Timeline>>>;

pub(super) struct Recorder {
    timeline: Slot,
    is_recording: bool,
    /// Recording has been turned off, and traces of earlier decisions may still come.
    is_draining: bool,
    /// Done when they have.
    pub waiter: Option<Arc<Completion>>,
}

impl Recorder {
    pub fn new(timeline: Slot) -> Self {
        Self { timeline, is_recording: false, is_draining: false, waiter: None }
    }

    pub fn switch(&mut self, on: bool, executors: &mut [Executor]) {
        (self.is_recording, self.is_draining) = (on, !on);
        executors.iter_mut().for_each(|executor| executor.ledger.is_recording = on);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn write(&self, trace: Trace) {
        if let Some(timeline) = &mut *self.timeline.lock() {
            timeline.add(trace);
        }
    }

    /// Hands this member's finished traces to the node.
    pub fn collect(&self, executors: &mut [Executor], node: &mut Node) {
        if self.is_recording || self.is_draining {
            let traces = executors.iter_mut().flat_map(|executor| executor.ledger.traces.drain(..));
            traces.for_each(|trace| node.trace(trace));
        }
    }

    /// Ends the draining if it can, and returns whether it did. The node must have no events left.
    pub fn drain(&mut self, executors: &[Executor], node: &mut Node) -> bool {
        let is_through = |Executor { ledger, .. }: &Executor| {
            ledger.open_traces == 0 && ledger.traces.is_empty()
        };
        let has_drained = self.is_draining && executors.iter().all(is_through) && node.recorded();
        if has_drained {
            self.is_draining = false;
            self.release_waiter();
        }
        has_drained
    }

    fn release_waiter(&mut self) {
        if let Some(waiter) = self.waiter.take() {
            waiter.complete(Ok(Reply::Outputs(Vec::new())));
        }
    }
}

/// No more traces come to an engine that has ended.
impl Drop for Recorder {
    fn drop(&mut self) {
        self.release_waiter();
    }
}
