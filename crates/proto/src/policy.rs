//! The settings that the protocol uses.

use std::time::Duration;

/// Each field but the last is the setting of that name in `ringfuse::Config`.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub fusion_threshold: usize,
    pub peer_timeout: Duration,
    pub stall_warning: Duration,
    pub stall_timeout: Duration,
    /// Whether the job can go on without a rank. A rank that hangs then counts as lost.
    pub is_elastic: bool,
}

impl Policy {
    /// The time between two *ticks*, at which a member sends heartbeats and looks for timeouts.
    pub fn tick(&self) -> Duration {
        let shortest = self.peer_timeout.min(self.stall_warning).min(self.stall_timeout);
        (shortest / 8).clamp(Duration::from_millis(1), Duration::from_millis(250))
    }
}
