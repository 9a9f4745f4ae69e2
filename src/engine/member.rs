//! A running member of a job: how it starts, and how it closes.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use proto::{BucketSizes, Layout, Policy, Rank};

use super::detached::Detached;
use super::event_loop::{EventLoop, SharedState};
use super::failure_origin::FailureOrigin;
use super::inbox::{self, Inbox};
use super::planners::Planners;
use super::{DeviceBackend, Driver, Held, JobScope, SetState};
use crate::bootstrap::{self, RankKind, RendezvousConfig};
use crate::config::{Settings, Transport};
use crate::error::{Error, Result, error};
use crate::sys::{BackgroundPoller, Heap, cpus};
use crate::telemetry::{LauncherClient, Stats, Timeline, warn};

/// A member, with its background thread. Dropping it closes it.
pub(crate) struct Engine {
    pub driver: Arc<Driver>,
    pub layout: Arc<Layout>,
    /// Where shared buffers lie. `None` if no other member shares memory with this one.
    pub heap: Option<Arc<Heap>>,
    /// What carries data to ranks that share no memory with this member.
    pub network_transport: Transport,
    pub ranks: Range<Rank>,
    /// The device of each rank. Empty if there is a single rank that may use any device.
    devices: Vec<usize>,
    /// The state of each rank in the process set of the whole job.
    worlds: Vec<Arc<SetState>>,
    /// Held while the timeline is started or stopped.
    timeline_switch: Mutex<()>,
    thread: Mutex<Option<JoinHandle<()>>>,
    closed_cleanly: Arc<AtomicBool>,
    job: Mutex<JobScope>,
}

impl Engine {
    /// Starts a rank for each of `devices`, or one rank if `devices` is empty. Blocks until all ranks
    /// of the job have started.
    pub fn start(
        rendezvous: RendezvousConfig,
        settings: &Settings,
        devices: Vec<usize>,
        device_backend: Option<Arc<dyn DeviceBackend>>,
    ) -> Result<Self> {
        let may_be_pinned = rendezvous.may_be_pinned;
        let is_elastic = matches!(rendezvous.rank_kind, RankKind::Generation(_));
        let connections = bootstrap::connect(rendezvous, devices.len().max(1), settings)?;
        let layout = connections.layout.clone();
        let heap = connections.heap.clone();
        let job = JobScope { id: connections.job_id.clone(), generation: 0, held: Held::default() };
        let ranks = layout.members()[connections.me].ranks.clone();
        let rank = ranks.start;
        let network_transport = connections.network_transport;
        let cannot_start = |why| error!(System, "rank {rank} cannot start its engine: {why}");

        let &Settings { fusion_threshold, peer_timeout, .. } = settings;
        let [stall_warning, stall_timeout] = connections.stall_times;
        let policy =
            Policy { fusion_threshold, peer_timeout, stall_warning, stall_timeout, is_elastic };
        let failure_origin = FailureOrigin::new(LauncherClient::of(settings), is_elastic);
        let bucket_sizes = settings.plans.then(|| BucketSizes::new(&layout, fusion_threshold));
        let shared = Arc::new(SharedState {
            inbox: Inbox::new(failure_origin, Planners::new(bucket_sizes)),
            detached: ranks
                .clone()
                .map(|it| (it, Detached::new(format!("rank {it}"), stall_timeout).into()))
                .collect(),
            stats: ranks.clone().map(|_| Arc::new(Mutex::new(Stats::new(layout.size())))).collect(),
            timeline: Arc::default(),
            notifier: connections.notifier.clone(),
            background_poller: BackgroundPoller::new(connections.poller.clone())
                .map_err(cannot_start)?,
            devices: device_backend,
        });
        let event_loop = EventLoop::new(connections, shared.clone(), policy, settings);
        let driver = Arc::new(Driver::new(event_loop, shared, policy.tick()));

        let background = driver.clone();
        let run = move || {
            // A thread inherits the processors of its creator. If the launcher has pinned the trainer to
            // one core, with its two hardware threads, communication could not overlap with training.
            if may_be_pinned && cpus::allowed().len() <= 2 {
                cpus::unpin();
            }
            background.run_in_background(rank);
        };
        let thread = std::thread::Builder::new().name(format!("ringfuse-{rank}")).spawn(run);
        let engine = Self {
            driver,
            layout,
            heap,
            network_transport,
            worlds: ranks.clone().map(|rank| Arc::new(SetState::world(rank))).collect(),
            ranks,
            devices,
            timeline_switch: Mutex::new(()),
            thread: Mutex::new(Some(thread.map_err(cannot_start)?)),
            closed_cleanly: Arc::default(),
            job: Mutex::new(job),
        };
        if rank == 0 && settings.timeline.is_some() {
            let started = engine.set_timeline(settings.timeline.as_deref());
            started.inspect_err(|cause| engine.driver.send(|inbox| inbox.abort(cause.clone())))?;
        }
        Ok(engine)
    }

    pub fn stats(&self, rank: Rank) -> Stats {
        match self.driver.check_process() {
            Ok(()) => self.driver.shared.stats[rank - self.ranks.start].lock().clone(),
            Err(_) => Stats::new(self.layout.size()),
        }
    }

    /// `None` in a build that has no device backend.
    pub fn device_backend(&self) -> Option<&dyn DeviceBackend> {
        self.driver.shared.devices.as_deref()
    }

    /// Ends the timeline if there is one, and starts another at `path`. Only member 0 calls this.
    pub fn set_timeline(&self, path: Option<&Path>) -> Result<()> {
        self.driver.check_process()?;
        let _switching = self.timeline_switch.lock();
        // The new file is opened before the old timeline ends, so that a bad path loses nothing.
        let file = path.map(Timeline::open).transpose()?;
        if self.driver.shared.timeline.lock().is_some() {
            self.driver.stop_recording();
            self.finish_timeline()?;
        }
        if let Some((path, file)) = path.zip(file) {
            let timeline = Timeline::start(path, file, self.layout.clone())?;
            *self.driver.shared.timeline.lock() = Some(timeline);
            self.driver.send(|inbox| inbox.record(None));
        }
        Ok(())
    }

    fn finish_timeline(&self) -> Result<()> {
        let timeline = self.driver.shared.timeline.lock().take();
        timeline.map_or(Ok(()), Timeline::finish)
    }

    pub fn world(&self, rank: Rank) -> &Arc<SetState> {
        &self.worlds[rank - self.ranks.start]
    }

    pub fn job(&self) -> JobScope {
        self.job.lock().clone()
    }

    /// Makes this engine a generation of an elastic job, before any communicator uses it.
    pub fn set_job(&self, job: JobScope) {
        *self.job.lock() = job;
    }

    pub fn device(&self, rank: Rank) -> Option<usize> {
        self.devices.get(rank - self.ranks.start).copied()
    }

    pub fn have_all_left(&self) -> bool {
        self.worlds.iter().all(|world| world.has_left())
    }

    /// Leaves the job. Returns once this member's operations have ended and no other member needs it.
    /// Fails if the job has failed, or if there is an error that has reached no caller.
    pub fn close(&self) -> Result<()> {
        self.driver.check_process()?;
        self.end().inspect_err(|_| self.driver.unreported().dismiss())
    }

    fn end(&self) -> Result<()> {
        self.driver.shared.inbox.failure_origin.record_close();
        self.worlds.iter().for_each(|world| self.driver.leave(world));
        if inbox::is_in_callback() {
            // A waker has dropped the task that owned the communicator. The engine will end by itself.
            return Ok(());
        }
        // A second caller waits on this lock for as long as the first one waits for the thread.
        let mut thread = self.thread.lock();
        if let Some(thread) = thread.take() {
            // The thread catches its own panics, and turns them into the job's failure.
            let _ = thread.join();
        }
        self.finish_timeline().unwrap_or_else(|why| warn(&why.to_string()));
        self.job.lock().held = Held::default();
        let failure = self.driver.failure().or_else(|| self.driver.unreported().error());
        self.closed_cleanly.store(failure.is_none(), Relaxed);
        failure.map_or(Ok(()), Err)
    }

    /// A function that closes the engine if it is still running, and returns whether it ended well.
    /// The function does not keep the engine alive.
    pub fn closer(self: &Arc<Self>) -> impl FnOnce() -> bool + use<> {
        let engine = Arc::downgrade(self);
        let closed_cleanly = self.closed_cleanly.clone();
        move || {
            engine.upgrade().map_or_else(|| closed_cleanly.load(Relaxed), |it| it.close().is_ok())
        }
    }

    /// Ends a generation of an elastic job, unless it has failed already. All later calls get `cause`.
    pub fn supersede(&self, cause: Error) {
        self.driver.send(|inbox| inbox.supersede(cause));
    }

    /// Fails the job on all ranks. `what` is what this rank did, such as "panicked".
    pub fn abort(&self, what: &str) {
        self.driver.unreported().dismiss();
        let who = self.layout.describe(self.layout.member_of(self.ranks.start));
        self.driver.send(|inbox| inbox.abort(error!(PeerLost, "{who} {what}")));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.driver.check_process().is_err() {
            // The thread does not exist in a forked child, and its handle may by now mean another thread.
            return std::mem::forget(self.thread.get_mut().take());
        }
        // Each operation has got its error, and one that has reached no caller fails the exit.
        let _ = self.end();
    }
}
