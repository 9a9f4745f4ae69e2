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
#[cfg_attr(not(feature = "cuda"), path = "no_offload.rs")]
mod offload;
mod patience;
mod scope;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use parking_lot::Mutex;

pub(crate) use self::completion::{Completion, Launch, Operation, Reply};
use self::core::Core;
pub(crate) use self::driver::Driver;
pub(crate) use self::scope::Scope;
use crate::backend::gpu::Gpus;
use crate::bootstrap::{self, Meeting};
use crate::config::Settings;
use crate::error::{Result, error};
use crate::linux::cpus;
use crate::protocol::{Layout, Rank};

/// A running member. Dropping it closes it.
pub(crate) struct Engine {
    pub driver: Arc<Driver>,
    pub layout: Arc<Layout>,
    pub gpus: Arc<Gpus>,
    pub ranks: Range<Rank>,
    /// Each rank's device. Empty for a single rank that serves any.
    devices: Vec<usize>,
    /// Each rank's standing in the whole job.
    worlds: Vec<Arc<Scope>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    closed_cleanly: Arc<AtomicBool>,
}

impl Engine {
    /// Starts a rank for each of `devices`, or one if there are none, and blocks until all ranks
    /// have started.
    pub fn start(meeting: Meeting, settings: &Settings, devices: Vec<usize>) -> Result<Arc<Self>> {
        let closed_cleanly = Arc::new(AtomicBool::new(false));
        let started =
            Self::connect(meeting, settings, devices, closed_cleanly.clone()).map(Arc::new);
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
        devices: Vec<usize>,
        closed_cleanly: Arc<AtomicBool>,
    ) -> Result<Self> {
        let may_be_pinned = meeting.may_be_pinned;
        let wiring = bootstrap::connect(meeting, devices.len().max(1), settings)?;
        let (layout, gpus) = (wiring.layout.clone(), Arc::new(Gpus::new(settings)));
        let ranks = layout.members()[wiring.me].ranks.clone();
        let rank = ranks.start;
        let cannot_start = |why| error!(System, "rank {rank} cannot start its engine: {why}");
        let driver = Arc::new(Driver::new(wiring, gpus.clone(), settings).map_err(cannot_start)?);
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
        let worlds = ranks.clone().map(|rank| Arc::new(Scope::world(rank))).collect();
        Ok(Self { driver, layout, gpus, ranks, devices, worlds, thread, closed_cleanly })
    }

    pub fn world(&self, rank: Rank) -> &Arc<Scope> {
        &self.worlds[rank - self.ranks.start]
    }

    pub fn device(&self, rank: Rank) -> Option<usize> {
        self.devices.get(rank - self.ranks.start).copied()
    }

    pub fn have_all_left(&self) -> bool {
        self.worlds.iter().all(|world| world.has_left())
    }

    /// Leaves the job, and returns once this member's operations have ended and no other one needs
    /// it. Fails if the job has.
    pub fn close(&self) -> Result<()> {
        self.worlds.iter().for_each(|world| self.driver.leave(world));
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
        let who = self.layout.describe(self.layout.member_of(self.ranks.start));
        self.driver.abort(error!(PeerLost, "{who} {what}"));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A failure has been reported to every operation that it affected.
        let _ = self.close();
    }
}
