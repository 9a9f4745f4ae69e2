//! The communicator: what it knows about its ranks, and how it closes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use proto::{Rank, RankSet, SetId, limits};

use super::Pending;
use super::names::Names;
use super::samplers::Samplers;
use crate::buffer::{Element, Shared};
use crate::config::Transport;
use crate::engine::{Driver, Engine, SetState};
use crate::error::{Result, error};
use crate::sys::SharedBlock;

/// One rank's connection to a job, or to a [process set](Self::process_set) within a job.
///
/// # Names
///
/// Operations on tensors match by name, so ranks may submit them in any order and from any thread.
/// The first use of a name on one rank matches its first use on the others, the second use matches
/// the second, and so on. A name has at most 1,024 bytes, and belongs to one communicator. If all
/// ranks make their calls in the same order anyway, give [`UNNAMED`](crate::UNNAMED) as the name.
///
/// # Blocking and asynchronous calls
///
/// A blocking call borrows its buffer. An `_async` call owns its buffer and returns a [`Pending`],
/// which later gives the result or the error. Operations that are ready at the same time travel
/// together, so submit all that you can before you wait. A thread that serves several ranks must use
/// the asynchronous calls.
///
/// # Errors
///
/// If a rank refuses the arguments of a call, or if ranks disagree about them, that operation fails on
/// all ranks and the communicator stays usable. If a rank is lost, every operation fails.
/// [`ErrorKind`](crate::ErrorKind) tells which of these has happened.
///
/// # Closing
///
/// Dropping a communicator [closes](Self::close) it, once the process sets made from it have been
/// dropped too. If a panic drops the job's communicator, the job fails instead.
#[doc(alias = "ProcessGroup", alias = "MPI_Comm")]
pub struct Communicator(pub(super) Arc<Inner>);

/// The fields drop in order. So the rank leaves this set first, then the set that this one was made
/// from, and only then does the engine wait for the other ranks.
pub(super) struct Inner {
    leave_guard: Arc<LeaveGuard>,
    /// The communicator's ranks, by their numbers in the whole job.
    pub ranks: RankSet,
    /// Whether all these ranks share memory with each other.
    pub shares_memory: bool,
    pub names: Mutex<Names>,
    samplers: Mutex<Samplers>,
    _parent: Option<Arc<Inner>>,
    pub engine: Arc<Engine>,
}

/// Makes this rank leave a process set when it is dropped.
pub(super) struct LeaveGuard {
    pub state: Arc<SetState>,
    pub driver: Arc<Driver>,
}

impl Drop for LeaveGuard {
    fn drop(&mut self) {
        self.driver.leave(&self.state);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if std::thread::panicking() && self.leave_guard.state.id == SetId::WORLD {
            self.engine.abort("panicked");
        }
    }
}

impl Communicator {
    pub(crate) fn of_job(engine: Arc<Engine>, rank: Rank) -> Self {
        let guard = LeaveGuard { state: engine.world(rank).clone(), driver: engine.driver.clone() };
        Self::new(Arc::new(guard), RankSet::range(0..engine.layout.size()), None, engine)
    }

    pub(super) fn new(
        leave_guard: Arc<LeaveGuard>,
        ranks: RankSet,
        _parent: Option<Arc<Inner>>,
        engine: Arc<Engine>,
    ) -> Self {
        let names = Mutex::new(Names::new(leave_guard.state.id));
        let leader = engine.layout.leader_of(leave_guard.state.rank);
        let shares_memory = ranks.iter().all(|rank| engine.layout.leader_of(rank) == leader);
        let samplers = Mutex::default();
        Self(Arc::new(Inner {
            leave_guard,
            ranks,
            shares_memory,
            names,
            samplers,
            _parent,
            engine,
        }))
    }

    /// Another handle to the same communicator.
    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }

    pub(crate) fn samplers(&self) -> MutexGuard<'_, Samplers> {
        self.0.samplers.lock()
    }

    /// The part of [`close`](Self::close) that does not wait.
    pub(crate) fn leave(&self) {
        self.engine().driver.leave(self.state());
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(super) fn state(&self) -> &Arc<SetState> {
        &self.0.leave_guard.state
    }

    /// This rank's number in the whole job.
    pub(super) fn global_rank(&self) -> Rank {
        self.state().rank
    }

    pub(crate) fn served_device(&self) -> Option<usize> {
        self.0.engine.device(self.global_rank())
    }

    /// This rank's number within the communicator, from 0.
    pub fn rank(&self) -> usize {
        self.0.ranks.position(self.global_rank())
    }

    /// The number of ranks, whether or not they have joined.
    #[doc(alias = "world_size")]
    pub fn size(&self) -> usize {
        self.0.ranks.len()
    }

    /// This rank's number among the communicator's ranks on its host.
    pub fn local_rank(&self) -> usize {
        self.local_ranks().take_while(|&rank| rank < self.global_rank()).count()
    }

    /// The number of the communicator's ranks on this host.
    pub fn local_size(&self) -> usize {
        self.local_ranks().count()
    }

    /// A number that is equal for two ranks exactly when they are on one host. `None` if the
    /// communicator has no such rank.
    pub fn host_of(&self, rank: usize) -> Option<usize> {
        let layout = &self.engine().layout;
        Some(layout.members()[layout.member_of(self.0.ranks.nth(rank)?)].host)
    }

    /// Starts the operation that `submit` returns, and waits for it for at most `timeout`. The handle
    /// may still be pending afterwards. [`Pending::wait_timeout`] does the same for a handle that you
    /// already have.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let comm = ringfuse::init()?;
    /// let pending = comm.run_for(Duration::from_secs(60), |comm| comm.barrier_async());
    /// assert!(pending.is_done());
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn run_for<T, B>(
        &self,
        timeout: Duration,
        submit: impl FnOnce(&Self) -> Pending<T, B>,
    ) -> Pending<T, B> {
        let pending = submit(self);
        pending.wait_until_done(timeout);
        pending
    }

    /// How host data travels between this rank and `rank`. The answer is never [`Transport::Auto`].
    /// `None` if the communicator has no such rank.
    pub fn transport_to(&self, rank: usize) -> Option<Transport> {
        let engine = self.engine();
        let other = self.0.ranks.nth(rank)?;
        let is_near = engine.layout.leader_of(other) == engine.layout.leader_of(self.global_rank());
        Some(if is_near { Transport::Shm } else { engine.network_transport })
    }

    /// Allocates `len` zeros in memory that the other ranks of this host can map. The other ranks take
    /// no part in this call.
    ///
    /// If all ranks of the communicator are on one host and all give shared buffers as their input, the
    /// ranks read each other's buffers directly. That holds for an allreduce in place, a reducescatter, an
    /// allgather and a broadcast, but not with a prescale or compression, nor for an average of integers.
    /// In every other use, a shared buffer behaves like a `Vec`, and
    /// [`Stats::fallbacks`](crate::Stats::fallbacks) counts that. The result has the same bits either way.
    ///
    /// ```
    /// use ringfuse::ReduceOp;
    ///
    /// ringfuse::launch(2, |comm| {
    ///     let mut gradient = comm.shared_buffer::<f32>(1000)?;
    ///     gradient.fill(0.5);
    ///     comm.allreduce("gradient", &mut gradient, ReduceOp::Sum)?;
    ///     assert_eq!(gradient[..], [1.0; 1000]);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn shared_buffer<T: Element>(&self, len: usize) -> Result<Shared<T>> {
        self.engine().driver.check_process()?;
        match SharedBlock::new(self.engine().heap.as_ref(), len.saturating_mul(size_of::<T>())) {
            Ok(block) => Ok(Shared::new(block, len)),
            Err(why) => Err(error!(
                InvalidArgument,
                "rank {} cannot have a shared buffer of {len} {}: {why}",
                self.global_rank(),
                T::DTYPE
            )),
        }
    }

    fn local_ranks(&self) -> impl Iterator<Item = usize> {
        let layout = &self.0.engine.layout;
        let rank = self.global_rank();
        let host = |rank| layout.members()[layout.member_of(rank)].host;
        self.0.ranks.iter().filter(move |&other| host(other) == host(rank))
    }

    /// Leaves the communicator and the process sets made from it. The operations that this rank has
    /// submitted still run. Any other operation that needs this rank fails, with an error that names it.
    ///
    /// On the whole job's communicator, this blocks until this rank's operations have ended. Rank 0
    /// coordinates the job, and the lowest rank of each host relays its host's messages. Those ranks
    /// also block until the ranks that need them have closed. If a process has a rank for each of
    /// several GPUs, only the last of them to close blocks. If no operation is matched and no rank
    /// closes for the [stall timeout](crate::Config::stall_timeout) meanwhile, the job fails.
    ///
    /// This returns an error if the job has failed. On the whole job's communicator, it also returns an
    /// error that has reached no caller: that of a [`send`](Self::send) whose tensor is lost, or that of
    /// a [dropped handle](Pending). If the communicator is only dropped, such an error is printed when the
    /// process exits, and turns the status 0 into 1.
    ///
    /// Closing a second time changes nothing.
    #[doc(alias = "shutdown", alias = "finalize", alias = "destroy_process_group")]
    pub fn close(&self) -> Result<()> {
        let engine = self.engine();
        self.leave();
        if self.state().id == SetId::WORLD && engine.have_all_left() {
            return engine.close();
        }
        engine.driver.failure().map_or(Ok(()), Err)
    }

    /// Fails the whole job on all ranks, as a panic does, so that no rank waits any more. The ranks get a
    /// [`PeerLost`](crate::ErrorKind::PeerLost) error that names this rank and gives `reason`.
    pub fn abort(&self, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(limits::NAME_BYTES)];
        self.engine().abort(&format!("has given up: {reason}"));
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
