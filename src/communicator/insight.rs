//! Statistics and the timeline.

use std::path::Path;

use super::Communicator;
use crate::error::Result;
use crate::stats::Stats;

/// # Where the time goes
impl Communicator {
    /// This rank's counters, which cover all its communicators. They are always kept.
    pub fn stats(&self) -> Stats {
        self.engine().stats(self.global_rank())
    }

    /// Has all ranks of the job record their operations in one file, which opens in Perfetto. It
    /// replaces the file, and ends the timeline that is being recorded, if there is one.
    ///
    /// Rank 0 of the whole job writes the file. On other ranks this does nothing, so all may call
    /// it. [`Config::timeline`](crate::Config::timeline) records from the start.
    pub fn start_timeline(&self, path: impl AsRef<Path>) -> Result<()> {
        if self.global_rank() == 0 {
            self.engine().set_timeline(Some(path.as_ref()))
        } else {
            Ok(())
        }
    }

    /// Ends the timeline, as the end of the job would. On rank 0 of the whole job it returns when
    /// the file has every operation that had been decided. On other ranks it does nothing.
    pub fn stop_timeline(&self) -> Result<()> {
        if self.global_rank() == 0 { self.engine().set_timeline(None) } else { Ok(()) }
    }
}
