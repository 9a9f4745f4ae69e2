//! Decides whether a failed attempt is worth another one. Rust's retry loop and Python's both ask here.

use std::sync::atomic::Ordering::Relaxed;

use super::Job;
use crate::ErrorKind;

/// A fault is not a lost rank if this many attempts in a row fail with no commit and no change of
/// members. A full `/dev/shm` is an example, because NCCL reports it as it reports a lost peer.
const MAX_FRUITLESS_ATTEMPTS: usize = 10;

/// What a retry loop remembers of its failed attempts.
#[derive(Default)]
pub struct RetryPolicy {
    last_message: Option<String>,
    member_changes: u64,
    fruitless_attempts: usize,
}

impl RetryPolicy {
    /// Records a failed attempt, and returns whether to make another. `kind` is `None` if the program
    /// itself has asked for a new generation.
    ///
    /// Two errors look like a change of members but are bugs of the program, and would recur in every
    /// attempt. One comes from a process set of an earlier generation: this generation's engine is then
    /// still healthy. The other comes when a rank closes a process set that others still need: the
    /// same `PeerExited` error then comes twice in a row.
    pub fn should_retry(
        &mut self,
        job: &Job,
        kind: Option<ErrorKind>,
        message: String,
        has_committed: bool,
    ) -> bool {
        let changes = job.membership.shared.member_changes.load(Relaxed);
        let has_changed = std::mem::replace(&mut self.member_changes, changes) != changes;
        self.fruitless_attempts =
            if has_committed || has_changed { 0 } else { self.fruitless_attempts + 1 };
        let is_new = self.last_message.replace(message) != self.last_message;
        let is_about_members = match kind {
            None => true,
            Some(ErrorKind::PeerExited) => is_new,
            Some(ErrorKind::PeerLost | ErrorKind::Superseded) => {
                job.communicator().engine().driver.failure().is_some()
            }
            Some(_) => false,
        };
        is_about_members && self.fruitless_attempts < MAX_FRUITLESS_ATTEMPTS
    }
}
