//! Statistics and the timeline.

use std::path::Path;

use super::Communicator;
use crate::error::Result;
use crate::telemetry::Stats;

/// # Where the time goes
impl Communicator {
    /// This rank's counters, which cover all its communicators. They need not be switched on. A forked
    /// child takes no part in the job, so there they are all zero.
    pub fn stats(&self) -> Stats {
        self.engine().stats(self.global_rank())
    }

    /// Starts a *timeline*: a trace of the operations of all ranks, in one file that opens in Perfetto. An
    /// existing file is replaced. If another timeline is being recorded, that timeline is ended first.
    ///
    /// Rank 0 of the whole job writes the file. On other ranks this does nothing, so all ranks may
    /// call it. [`Config::timeline`](crate::Config::timeline) records from the start.
    #[doc(alias = "trace", alias = "profile")]
    pub fn start_timeline(&self, path: impl AsRef<Path>) -> Result<()> {
        if self.global_rank() == 0 {
            self.engine().set_timeline(Some(path.as_ref()))
        } else {
            Ok(())
        }
    }

    /// Ends the timeline, as the end of the job would. On rank 0 of the whole job this returns
    /// when every operation that had been negotiated is in the file. On other ranks it does nothing.
    pub fn stop_timeline(&self) -> Result<()> {
        if self.global_rank() == 0 { self.engine().set_timeline(None) } else { Ok(()) }
    }
}
