//! The event loop's part in the timeline. It passes traces on, and knows when the last one has come.

use std::sync::Arc;

use parking_lot::Mutex;
use proto::{Node, Trace};

use super::clock::Clock;
use super::executor::Executor;
use super::{Completion, Reply};
use crate::error::Error;
use crate::telemetry::Timeline;

/// Member 0's open timeline. The event loop adds traces to it. The thread that stops the timeline
/// takes it out, and waits for the file to be written.
pub(super) type SharedTimeline = Arc<Mutex<Option<Timeline>>>;

pub(super) struct TimelineRecorder {
    timeline: SharedTimeline,
    is_recording: bool,
    /// Recording has been turned off, and traces of earlier decisions may still come.
    is_draining: bool,
    /// Completed when the last of those traces has come.
    pub waiter: Option<Arc<Completion>>,
}

impl TimelineRecorder {
    pub fn new(timeline: SharedTimeline) -> Self {
        Self { timeline, is_recording: false, is_draining: false, waiter: None }
    }

    pub fn switch(&mut self, on: bool, executors: &mut [Executor]) {
        self.is_recording = on;
        self.is_draining = !on;
        executors.iter_mut().for_each(|executor| executor.metrics.is_recording = on);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn write(&self, trace: Trace) {
        if let Some(timeline) = &mut *self.timeline.lock() {
            timeline.add(trace);
        }
    }

    /// Adds the waits that the job's failure has ended, and gives the file a moment to be written.
    pub fn write_failure(
        &self,
        cause: &Error,
        executors: &mut [Executor],
        node: &mut Node,
        clock: &Clock,
    ) {
        let Some(timeline) = &mut *self.timeline.lock() else { return };
        for executor in &mut *executors {
            executor.end_trace();
            executor.metrics.traces.drain(..).for_each(|trace| timeline.add(trace));
        }
        let at = executors[0].metrics.time(clock.moment());
        timeline.add_failure(cause.to_string(), node.waiting_operations(clock.now()), at);
    }

    /// Hands this member's finished traces to the node.
    pub fn collect(&self, executors: &mut [Executor], node: &mut Node) {
        if self.is_recording || self.is_draining {
            let traces =
                executors.iter_mut().flat_map(|executor| executor.metrics.traces.drain(..));
            traces.for_each(|trace| node.trace(trace));
        }
    }

    /// Ends the draining if the last trace has come, and returns whether it has. The node must have no events left.
    pub fn drain(&mut self, executors: &[Executor], node: &mut Node) -> bool {
        let is_drained = |Executor { metrics, .. }: &Executor| {
            metrics.open_traces == 0 && metrics.traces.is_empty()
        };
        let has_drained = self.is_draining && executors.iter().all(is_drained) && node.recorded();
        if has_drained {
            self.is_draining = false;
            self.release_waiter();
        }
        has_drained
    }

    fn release_waiter(&mut self) {
        if let Some(waiter) = self.waiter.take() {
            waiter.complete(Ok(Reply::DONE));
        }
    }
}

/// An engine that has ended gets no more traces, so nobody should wait for them.
impl Drop for TimelineRecorder {
    fn drop(&mut self) {
        self.release_waiter();
    }
}
