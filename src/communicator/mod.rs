//! The public face of a rank.

mod call;
mod insight;
mod loan;
mod movement;
mod reduction;
mod synchronisation;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use synchronisation::Joined;

use crate::buffer::Shared;
use crate::config::Transport;
use crate::element::Element;
use crate::engine::{Driver, Engine, Scope};
use crate::error::{Result, error};
use crate::linux::Block;
use crate::names::Names;
use crate::pending::Pending;
use crate::protocol::{Rank, RankSet, SetId, limits};

/// One rank's connection to a job, or to a [process set](Self::process_set) within one.
///
/// # Names
///
/// Operations on tensors match by name, so ranks may submit them in any order and from any thread.
/// The first use of a name on one rank matches its first use on the others, the second the second,
/// and so on. A name has at most 1,024 bytes, and belongs to its communicator.
///
/// # Blocking and asynchronous calls
///
/// A blocking call borrows its buffer. An `_async` call owns it and returns a
/// [`Pending`](crate::Pending), through which every error comes. Operations that are ready
/// together travel together, so submit all that you can before you wait. A thread that serves
/// several ranks must use the asynchronous calls.
///
/// # Errors
///
/// When a rank refuses its arguments, or ranks disagree, that operation fails on all ranks and the
/// communicator stays usable. When a rank is lost, everything fails. [`ErrorKind`](crate::ErrorKind)
/// tells which happened.
///
/// # Closing
///
/// Dropping a communicator [closes](Self::close) it, once the process sets made from it have been
/// dropped too. Dropping the job's communicator in a panic fails the job instead.
pub struct Communicator(Arc<Membership>);

/// Fields drop in order: this set is left before the one that it was made from, and the engine
/// waits for the others only after that.
struct Membership {
    place: Arc<Place>,
    /// As ranks of the whole job.
    ranks: RankSet,
    /// Whether they all do.
    shares_memory: bool,
    names: Mutex<Names>,
    _parent: Option<Arc<Membership>>,
    engine: Arc<Engine>,
}

/// This rank's place in a process set, which it leaves when this is dropped.
struct Place {
    scope: Arc<Scope>,
    driver: Arc<Driver>,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.driver.leave(&self.scope);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if std::thread::panicking() && self.place.scope.id == SetId::WORLD {
            self.engine.abort("panicked");
        }
    }
}

impl Communicator {
    pub(crate) fn of_job(engine: Arc<Engine>, rank: Rank) -> Self {
        let place =
            Arc::new(Place { scope: engine.world(rank).clone(), driver: engine.driver.clone() });
        Self::new(place, RankSet::range(0..engine.layout.size()), None, engine)
    }

    fn new(
        place: Arc<Place>,
        ranks: RankSet,
        parent: Option<Arc<Membership>>,
        engine: Arc<Engine>,
    ) -> Self {
        let names = Mutex::new(Names::new(place.scope.id));
        let leader_of = |rank| engine.layout.leader_of(rank);
        let shares_memory = ranks.iter().all(|rank| leader_of(rank) == leader_of(place.scope.rank));
        Self(Arc::new(Membership { place, ranks, shares_memory, names, _parent: parent, engine }))
    }

    /// Another handle to the same membership.
    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// The part of [`close`](Self::close) that does not wait.
    pub(crate) fn leave(&self) {
        self.0.engine.driver.leave(&self.0.place.scope);
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    fn global_rank(&self) -> Rank {
        self.0.place.scope.rank
    }

    pub(crate) fn served_device(&self) -> Option<usize> {
        self.0.engine.device(self.global_rank())
    }

    /// This rank's number within the communicator, from 0.
    pub fn rank(&self) -> usize {
        self.0.ranks.position(self.global_rank())
    }

    /// The number of ranks, whether or not they have joined.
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

    /// A blocking call with a timeout: starts the operation that `submit` returns, and waits for it
    /// for at most `timeout`. The handle may still be pending. Unlike an asynchronous call that is
    /// followed by a wait, this does not wake the background thread, which saves some microseconds.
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
        let driver = &self.engine().driver;
        let pending = driver.quietly(|| submit(self));
        pending.drive(driver, timeout);
        pending
    }

    /// How host data travels between this rank and `rank`: never [`Transport::Auto`]. `None` if the
    /// communicator has no such rank.
    pub fn transport_to(&self, rank: usize) -> Option<Transport> {
        let (engine, other) = (self.engine(), self.0.ranks.nth(rank)?);
        let is_near = engine.layout.leader_of(other) == engine.layout.leader_of(self.global_rank());
        Some(if is_near { Transport::Shm } else { engine.far_transport })
    }

    /// Zeros in memory that the other ranks of this host can map. It is a local call.
    ///
    /// When all ranks of a communicator are on one host and give such buffers to an allreduce, it
    /// copies nothing, unless it has a prescale or compression or averages integers. In all other
    /// cases this is a buffer like any other. The result has the same bits either way.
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
        match Block::new(self.engine().heap.as_ref(), len.saturating_mul(size_of::<T>())) {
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
        let (layout, rank) = (&self.0.engine.layout, self.global_rank());
        let host = |rank| layout.members()[layout.member_of(rank)].host;
        self.0.ranks.iter().filter(move |&other| host(other) == host(rank))
    }

    /// Leaves the communicator and the process sets made from it. What this rank has submitted
    /// still runs. Any other operation that needs this rank fails, with an error that names it.
    ///
    /// For the whole job this blocks until this rank's operations have ended. Rank 0, which
    /// coordinates, and the lowest rank of each host, which relays, also stay until the ranks that
    /// need them have closed. Of the ranks that share an engine, one for each GPU, only the last to
    /// close blocks. It fails if the job has failed. Closing again changes nothing.
    pub fn close(&self) -> Result<()> {
        let Membership { place, engine, .. } = &*self.0;
        self.leave();
        if place.scope.id == SetId::WORLD && engine.have_all_left() {
            return engine.close();
        }
        engine.driver.failure().map_or(Ok(()), Err)
    }

    /// Fails the whole job on all ranks, as a panic does, so that nothing waits any more. They get
    /// [`PeerLost`](crate::ErrorKind::PeerLost), with this rank and `reason`.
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
