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
mod ledger;
#[cfg_attr(not(feature = "cuda"), path = "no_offload.rs")]
mod offload;
mod patience;
mod recorder;
mod scope;
mod witness;

use std::ops::Range;
use std::path::Path;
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
use crate::config::{Settings, Transport};
use crate::error::{Error, Result, error};
use crate::linux::{Heap, cpus};
use crate::protocol::{Layout, Rank};
use crate::stats::Stats;
use crate::timeline::Timeline;
use crate::warning::warn;

/// What the core writes and callers read.
struct Accounts {
    /// One for each rank.
    stats: Vec<Arc<Mutex<Stats>>>,
    timeline: recorder::Slot,
}

/// A running member. Dropping it closes it.
pub(crate) struct Engine {
    pub driver: Arc<Driver>,
    pub layout: Arc<Layout>,
    pub gpus: Arc<Gpus>,
    pub heap: Option<Arc<Heap>>,
    /// What carries data to ranks that share no memory with this one.
    pub far_transport: Transport,
    pub ranks: Range<Rank>,
    /// Each rank's device. Empty for a single rank that serves any.
    devices: Vec<usize>,
    /// Each rank's standing in the whole job.
    worlds: Vec<Arc<Scope>>,
    accounts: Accounts,
    /// Held while the timeline is started or stopped.
    timeline_switch: Mutex<()>,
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
        let (may_be_pinned, is_thread) = (meeting.may_be_pinned, meeting.is_of_threads());
        let wiring = bootstrap::connect(meeting, devices.len().max(1), settings)?;
        let (layout, gpus) = (wiring.layout.clone(), Arc::new(Gpus::new(settings, is_thread)));
        let ranks = layout.members()[wiring.me].ranks.clone();
        let (rank, heap, far_transport) = (ranks.start, wiring.heap.clone(), wiring.far_transport);
        let cannot_start = |why| error!(System, "rank {rank} cannot start its engine: {why}");
        let stats = ranks.clone().map(|_| Arc::new(Mutex::new(Stats::new(layout.size()))));
        let accounts = Accounts { stats: stats.collect(), timeline: Arc::default() };
        let driver =
            Arc::new(Driver::new(wiring, gpus.clone(), &accounts, settings).map_err(cannot_start)?);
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
        let timeline_switch = Mutex::new(());
        let engine = Self {
            driver,
            layout,
            gpus,
            heap,
            far_transport,
            ranks,
            devices,
            worlds,
            accounts,
            timeline_switch,
            thread,
            closed_cleanly,
        };
        if rank == 0 && settings.timeline.is_some() {
            let started = engine.set_timeline(settings.timeline.as_deref());
            started.inspect_err(|cause| engine.driver.abort(cause.clone()))?;
        }
        Ok(engine)
    }

    pub fn stats(&self, rank: Rank) -> Stats {
        self.accounts.stats[rank - self.ranks.start].lock().clone()
    }

    /// Ends the timeline, if there is one, and starts another at `path`. Only for member 0.
    pub fn set_timeline(&self, path: Option<&Path>) -> Result<()> {
        self.driver.check_process()?;
        let _switching = self.timeline_switch.lock();
        // Before the old one ends, so that a bad path loses nothing.
        let file = path.map(Timeline::open).transpose()?;
        if self.accounts.timeline.lock().is_some() {
            self.driver.stop_recording();
            self.finish_timeline()?;
        }
        if let Some((path, file)) = path.zip(file) {
            let timeline = Timeline::start(path, file, self.layout.clone())?;
            *self.accounts.timeline.lock() = Some(timeline);
            self.driver.start_recording();
        }
        Ok(())
    }

    fn finish_timeline(&self) -> Result<()> {
        let timeline = self.accounts.timeline.lock().take();
        timeline.map_or(Ok(()), Timeline::finish)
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
        self.driver.check_process()?;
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
        self.finish_timeline().unwrap_or_else(|why| warn(why.message()));
        let failure = self.driver.failure();
        self.closed_cleanly.store(failure.is_none(), Relaxed);
        failure.map_or(Ok(()), Err)
    }

    /// Ends a generation of an elastic job, if it has not failed, and gives `cause` to all later calls.
    pub fn supersede(&self, cause: Error) {
        self.driver.supersede(cause);
    }

    /// Fails the job on all ranks. `what` is what this rank did, such as "panicked".
    pub fn abort(&self, what: &str) {
        let who = self.layout.describe(self.layout.member_of(self.ranks.start));
        self.driver.abort(error!(PeerLost, "{who} {what}"));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.driver.check_process().is_err() {
            // The thread does not exist here, and its handle may since have come to mean another.
            std::mem::forget(self.thread.get_mut().take());
        }
        // A failure has been reported to every operation that it affected.
        let _ = self.close();
    }
}
