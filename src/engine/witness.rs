//! Whether this member has been failed by another one. Whoever started the ranks needs to know, in
//! order to tell the cause of a failure from its echoes.

use std::sync::OnceLock;

use crate::error::{Error, ErrorKind};
use crate::report::{Launcher, Report};

pub(super) struct Witness {
    launcher: Launcher,
    /// Set once: whether the first trouble came from elsewhere.
    is_victim: OnceLock<bool>,
}

impl Witness {
    pub fn new(launcher: Launcher) -> Self {
        Self { launcher, is_victim: OnceLock::new() }
    }

    /// Before a caller can see `error`.
    pub fn observe(&self, error: &Error) {
        if matches!(error.kind(), ErrorKind::PeerExited | ErrorKind::PeerLost)
            && self.is_victim.set(true).is_ok()
        {
            self.launcher.tell(Report::Blame(error.to_string()));
        }
    }

    /// This member ends the job or leaves it, so whatever follows may be its own doing.
    pub fn confess(&self) {
        let _ = self.is_victim.set(false);
    }

    pub fn is_victim(&self) -> bool {
        self.is_victim.get() == Some(&true)
    }
}
