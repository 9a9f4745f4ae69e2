//! Notices data that has stopped moving, although every rank has submitted the operation and is alive.

use std::sync::Arc;
use std::time::Duration;

use proto::{Layout, Node, Policy};

use super::executor::Executor;
use crate::error::{Result, error};

pub(super) struct Watchdog {
    layout: Arc<Layout>,
    warning_time: Duration,
    timeout: Duration,
    has_warned: bool,
}

impl Watchdog {
    pub fn new(layout: Arc<Layout>, policy: Policy) -> Self {
        // A frozen peer or a broken link stops a batch too. Their errors must come first, because they name
        // that peer.
        let least = policy.peer_timeout.checked_add(Duration::from_secs(5)).unwrap_or_default();
        let [warning_time, timeout] =
            [policy.stall_warning, policy.stall_timeout].map(|it| it.max(least));
        Self { layout, warning_time, timeout, has_warned: false }
    }

    /// Must be called at each tick.
    pub fn check(
        &mut self,
        executors: &mut [Executor],
        node: &mut Node,
        now: Duration,
    ) -> Result<()> {
        let standstills =
            executors.iter_mut().filter_map(|it| Some((it.rank, it.standstill(now)?)));
        let longest = standstills.max_by_key(|(_, (_, time))| *time);
        let longest = longest.filter(|(_, (_, time))| *time >= self.warning_time.min(self.timeout));
        let has_warned = std::mem::replace(&mut self.has_warned, longest.is_some());
        let Some((rank, (descriptor, time))) = longest else { return Ok(()) };
        let report = format!(
            "on {}, {descriptor} has moved no data for {:.1} s, although all ranks have submitted it. Check the \
             network between the hosts, and its MTU",
            self.layout.describe_rank(rank),
            time.as_secs_f64()
        );
        if time >= self.timeout {
            return Err(error!(Stalled, "the job has stalled: {report}"));
        } else if !has_warned {
            node.warn(report);
        }
        Ok(())
    }
}
