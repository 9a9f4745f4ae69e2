//! Where the protocol meets IO.
//!
//! Callers put operations into an inbox. One thread at a time *drives* the [`Core`], which
//! negotiates them and moves their data: the background thread while callers compute, or a caller
//! that would otherwise wait.

mod clock;
mod completion;
mod control;
mod core;
mod driver;
mod executor;
mod inbox;
mod patience;
mod scope;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use parking_lot::Mutex;

pub(crate) use self::completion::{Completion, Operation, Reply};
use self::core::Core;
pub(crate) use self::driver::Driver;
pub(crate) use self::scope::Scope;
use crate::bootstrap::{self, Meeting};
use crate::config::Settings;
use crate::error::{Result, error};
use crate::linux::cpus;
use crate::protocol::{Layout, Rank};

/// A running member. Dropping it closes it.
pub(crate) struct Engine {
    pub driver: Arc<Driver>,
    pub layout: Arc<Layout>,
    pub rank: Rank,
    /// This rank's standing in the whole job.
    pub world: Arc<Scope>,
    thread: Mutex<Option<JoinHandle<()>>>,
    closed_cleanly: Arc<AtomicBool>,
}

impl Engine {
    /// Blocks until all ranks have started.
    pub fn start(meeting: Meeting, settings: &Settings) -> Result<Arc<Self>> {
        let closed_cleanly = Arc::new(AtomicBool::new(false));
        let started = Self::connect(meeting, settings, closed_cleanly.clone()).map(Arc::new);
        // Finalising MPI waits for all ranks, so none may still be waiting for this one.
        let engine = started.as_ref().map_or(Weak::new(), Arc::downgrade);
        bootstrap::before_finalize(move || match engine.upgrade() {
            Some(engine) => engine.close().is_ok(),
            None => closed_cleanly.load(Relaxed),
        });
        started
    }

    fn connect(
        meeting: Meeting,
        settings: &Settings,
        closed_cleanly: Arc<AtomicBool>,
    ) -> Result<Self> {
        let (rank, may_be_pinned) = (meeting.rank, meeting.may_be_pinned);
        let wiring = bootstrap::connect(meeting, settings)?;
        let layout = wiring.layout.clone();
        let cannot_start = |why| error!(System, "rank {rank} cannot start its engine: {why}");
        let driver = Arc::new(Driver::new(wiring, settings).map_err(cannot_start)?);
        let background = driver.clone();
        let thread =
            std::thread::Builder::new().name(format!("ringfuse-{rank}")).spawn(move || {
                // A thread inherits its creator's processors. If the launcher pinned the trainer to one
                // core, with its two hardware threads, communication could not overlap with it there.
                if may_be_pinned && cpus::allowed().len() <= 2 {
                    cpus::unpin();
                }
                background.run_in_background();
            });
        let thread = Mutex::new(Some(thread.map_err(cannot_start)?));
        Ok(Self { driver, layout, rank, world: Arc::new(Scope::world()), thread, closed_cleanly })
    }

    /// Leaves the job, and returns once this rank's operations have ended and no other rank needs
    /// it. Fails if the job has.
    pub fn close(&self) -> Result<()> {
        self.driver.leave(&self.world);
        if inbox::is_in_callback() {
            // A waker has dropped the task that owned the communicator. The engine ends by itself.
            return Ok(());
        }
        // A second caller waits on the lock for as long as the first one waits for the thread.
        let mut thread = self.thread.lock();
        if let Some(thread) = thread.take() {
            // The thread catches its own panics, and turns them into the job's failure.
            let _ = thread.join();
        }
        let failure = self.driver.failure();
        self.closed_cleanly.store(failure.is_none(), Relaxed);
        failure.map_or(Ok(()), Err)
    }

    /// Fails the job on all ranks. `what` is what this rank did, such as "panicked".
    pub fn abort(&self, what: &str) {
        let who = self.layout.describe(self.layout.member_of(self.rank));
        self.driver.abort(error!(PeerLost, "{who} {what}"));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A failure has been reported to every operation that it affected.
        let _ = self.close();
    }
}
