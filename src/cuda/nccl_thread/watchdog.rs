//! The thread that aborts blocking NCCL communicators when the job ends. The NCCL thread and the callers
//! cannot do that themselves, because they may be stuck in a call that waits for a dead peer.

use std::convert::Infallible;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError};

use crate::cuda::ahead::Ahead;
use crate::cuda::device::IgnoreCaptures;
use crate::cuda::device::nccl_wrapper::{Handles, Nccl};

/// Nothing is sent on it. Its sender is dropped when something has ended.
pub(super) type End = Receiver<Infallible>;

const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// `tasks` ends when the NCCL thread has made its last call of NCCL. No caller begins a launch after the
/// end of the `job`.
pub(super) fn run(nccl: Nccl, handles: &Handles, ahead: &Ahead, job: &End, tasks: &End) {
    let _ = job.recv();
    let _mode = IgnoreCaptures::new();
    nccl.interrupt(handles, || match tasks.recv_timeout(POLL_INTERVAL) {
        Err(RecvTimeoutError::Timeout) => false,
        _ if ahead.is_launching() => {
            std::thread::sleep(POLL_INTERVAL);
            false
        }
        _ => true,
    });
}
