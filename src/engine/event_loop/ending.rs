//! What the event loop does last, when the job has finished or failed.

use std::time::{Duration, Instant};

use sync::Ended;

use super::EventLoop;
use crate::error::Error;
use crate::telemetry::{LauncherReport, WarningQueue};

/// How long a failing member keeps trying to send the cause to its neighbours.
const ABORT_FLUSH_TIME: Duration = Duration::from_millis(300);

impl EventLoop {
    pub(super) fn finish(&self) -> Ended {
        self.send_summary();
        Ended
    }

    /// Passes the cause on to the neighbours, and then fails this member's operations.
    pub(super) fn handle_failure(&mut self, cause: Error) -> Ended {
        if self.executors.iter().any(|it| self.node.hung_ranks().contains(it.rank)) {
            self.shared.inbox.failure_origin.record_hang(cause.clone());
        }
        // The message with the cause may be queued behind others on a full link.
        self.transmit();
        let deadline = Instant::now() + ABORT_FLUSH_TIME;
        while !self.settle_control() && Instant::now() < deadline {
            self.poll_sockets(Duration::from_millis(1));
            self.serve_network();
            self.transmit();
        }
        self.fail(&cause)
    }

    /// Asks all neighbours to acknowledge their messages, and returns whether they have.
    fn settle_control(&mut self) -> bool {
        let mut is_settled = true;
        for link in &mut self.control {
            is_settled &= link.settle();
        }
        is_settled
    }

    fn send_summary(&self) {
        let usages = self.executors.iter().map(|it| (it.rank, it.metrics.total_usage())).collect();
        self.shared
            .inbox
            .failure_origin
            .launcher
            .send(LauncherReport::Summary(self.job_id.clone(), usages));
    }

    /// Ends every operation with `cause`. A caller may exit as soon as it has the error, so whatever must
    /// be reported or written comes first.
    pub(super) fn fail(&mut self, cause: &Error) -> Ended {
        self.recorder.write_failure(cause, &mut self.executors, &mut self.node, &self.clock);
        self.warnings = WarningQueue::default();
        self.send_summary();
        let inbox = &self.shared.inbox;
        let unopened = inbox.fail(cause);
        // No operation may give memory back while a device can still begin to use it.
        if let Some(mut devices) = self.devices.take_if(|devices| devices.begin_to_fail()) {
            devices.fail(inbox, cause);
        }
        unopened.into_iter().for_each(|operation| inbox.finish(operation, Err(cause.clone())));
        self.executors.iter_mut().for_each(|executor| executor.fail(inbox, cause));
        if let Some(devices) = &mut self.devices {
            devices.fail(inbox, cause);
        }
        Ended
    }
}
