//! Whether a member's first failure was its own or a peer's.
//!
//! When one rank fails, all others fail too. `launch` and `ringfuse run` use this record to report the
//! rank that failed first, and not those that failed because of it.

use std::sync::OnceLock;

use crate::error::{Error, ErrorKind};
use crate::telemetry::{LauncherClient, LauncherReport};

pub(crate) struct FailureOrigin {
    pub launcher: LauncherClient,
    /// An elastic job outlives a peer's failure, so only a stall explains a later exit.
    is_elastic: bool,
    /// Set by the first failure.
    is_peer: OnceLock<bool>,
    /// The job's failure, if a rank of this member has caused it by hanging.
    pub hang: OnceLock<Error>,
}

impl FailureOrigin {
    pub fn new(launcher: LauncherClient, is_elastic: bool) -> Self {
        Self { launcher, is_elastic, is_peer: OnceLock::new(), hang: OnceLock::new() }
    }

    /// Must be called before a caller can see `error`.
    pub fn record_error(&self, error: &Error) {
        if matches!(error.kind(), ErrorKind::PeerExited | ErrorKind::PeerLost | ErrorKind::Stalled)
            && self.is_peer.set(true).is_ok()
            && (!self.is_elastic || error.kind() == ErrorKind::Stalled)
        {
            let first_line = error.to_string().lines().take(1).collect();
            self.launcher.send(LauncherReport::PeerError(first_line));
        }
    }

    /// Says that this member is ending the job or leaving it, so it may be the cause of what follows.
    pub fn record_local(&self) {
        let _ = self.is_peer.set(false);
    }

    pub fn record_hang(&self, cause: Error) {
        self.record_local();
        self.hang.get_or_init(|| cause);
        self.launcher.send(LauncherReport::Hung);
    }

    /// Says that the program is closing the engine, so it does not hang any more.
    pub fn record_close(&self) {
        if self.hang.get().is_some() {
            self.launcher.send(LauncherReport::Resumed);
        }
    }

    pub fn is_peer(&self) -> bool {
        self.is_peer.get() == Some(&true)
    }
}
