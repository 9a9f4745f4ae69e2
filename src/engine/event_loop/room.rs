//! Sees to it that no caller waits for ever for room: in an outbox, or among the detached operations.

use std::time::Duration;

use super::EventLoop;
use crate::engine::Executor;

impl EventLoop {
    /// Must be called at each tick.
    pub(super) fn check_room(&mut self, now: Duration) {
        let devices = self.device_status();
        if devices.backlog == 0 {
            for no_room in self.executors.iter().filter_map(Executor::no_room) {
                self.node.report_no_room(no_room.into());
            }
        }
        let is_moving = self.host_backlog() + devices.backlog > 0;
        if let Some(cause) =
            self.shared.detached.iter().find_map(|(_, it)| it.check(is_moving, now))
        {
            self.shared.inbox.abort(cause);
        }
    }
}
