//! Operations without tensors: barrier, join, and the making of process sets.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{Communicator, Place};
use crate::backend::Operands;
use crate::engine::{Completion, Operation, Reply};
use crate::error::{Result, error};
use crate::pending::{Pending, Submitted};
use crate::protocol::{Descriptor, Extents, Name, RankSet, Request};

/// The result of [`Communicator::join`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Joined {
    last_rank: usize,
}

impl Joined {
    /// The rank with the newest weights: the last to join among those that contributed to the
    /// communicator's latest operation on tensors, or among all ranks if there has been none.
    pub fn last_rank(&self) -> usize {
        self.last_rank
    }
}

/// # Synchronisation and process sets
impl Communicator {
    /// Returns when every rank has called it or has joined.
    pub fn barrier(&self) -> Result<()> {
        self.request_barrier().wait()
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn barrier_async(&self) -> Pending<()> {
        self.nudged(self.request_barrier())
    }

    /// Says that this rank has run out of work, and returns when all ranks have.
    ///
    /// Meanwhile the operations of the others complete without this rank, on this communicator and
    /// on the process sets made from it, and this rank can submit nothing to those. What it
    /// submitted before still counts. Afterwards all ranks are active again, so a loop can join once
    /// in every epoch.
    ///
    /// A joined rank misses the updates that the others make. Broadcast the weights and the
    /// optimizer's state from [`last_rank`](Joined::last_rank) afterwards.
    ///
    /// ```
    /// use ringfuse::ReduceOp;
    ///
    /// ringfuse::launch(3, |comm| {
    ///     let mut weight = [0.0_f32];
    ///     for _batch in 0..=comm.rank() {
    ///         let mut gradient = [3.0];
    ///         comm.allreduce("gradient", &mut gradient, ReduceOp::Average)?;
    ///         weight[0] -= gradient[0];
    ///     }
    ///     let last = comm.join()?.last_rank();
    ///     comm.broadcast("weight", &mut weight, last)?;
    ///     assert_eq!((last, weight), (2, [-(3.0 + 2.0 + 1.0)]));
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn join(&self) -> Result<Joined> {
        self.request_join().wait()
    }

    /// Starts a [`join`](Self::join).
    pub fn join_async(&self) -> Pending<Joined, ()> {
        self.nudged(self.request_join())
    }

    /// A communicator of some of this one's `ranks`. Those ranks call this, and no others.
    ///
    /// The order of `ranks` does not matter: the lowest becomes rank 0 of the set. Sets may overlap,
    /// and ranks may submit to them in different orders. Messages name ranks by their number in the
    /// whole job. The list is what matches this call with the others', so a list that is refused
    /// fails on this rank alone.
    ///
    /// ```
    /// use ringfuse::ReduceOp;
    ///
    /// let sums = ringfuse::launch(4, |comm| {
    ///     let pair = comm.process_set(if comm.rank() % 2 == 0 { [0, 2] } else { [1, 3] })?;
    ///     let mut value = [comm.rank() as u32];
    ///     pair.allreduce("value", &mut value, ReduceOp::Sum)?;
    ///     Ok::<_, ringfuse::Error>(value[0])
    /// })?;
    /// assert_eq!(sums, [2, 4, 2, 4]);
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn process_set(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Self> {
        self.request_set(ranks).wait()
    }

    /// Starts a [`process_set`](Self::process_set).
    pub fn process_set_async(&self, ranks: impl IntoIterator<Item = usize>) -> Pending<Self, ()> {
        self.nudged(self.request_set(ranks))
    }

    fn request_barrier(&self) -> Pending<()> {
        self.request(Ok(Name::Barrier), |_| {}, |_| ())
    }

    fn request_join(&self) -> Pending<Joined, ()> {
        let scope = self.0.place.scope.clone();
        self.request(
            Ok(Name::Join),
            move |_| scope.unjoin(),
            |reply| match reply {
                Reply::Joined { last } => Joined { last_rank: last },
                _ => unreachable!("a join ends in its last rank"),
            },
        )
    }

    fn request_set(&self, ranks: impl IntoIterator<Item = usize>) -> Pending<Self, ()> {
        let ranks = self.subset(ranks);
        // The engine takes the place, so that it is left again if the handle has been dropped.
        let place = Arc::new(OnceLock::new());
        let (taken, scope, driver) =
            (place.clone(), self.0.place.scope.clone(), self.0.engine.driver.clone());
        let take_place = move |result: &Result<Reply>| {
            if let Ok(Reply::SetMade(id)) = result {
                taken
                    .get_or_init(|| Arc::new(Place { scope: Arc::new(scope.subset(*id)), driver }));
            }
        };
        let (name, parent) = (ranks.clone().map(Name::Set), self.0.clone());
        self.request(name, take_place, move |_| {
            let (place, ranks) = place.get().zip(ranks.ok()).expect("the set has been made");
            let engine = parent.engine.clone();
            Self::new(place.clone(), ranks, Some(parent), engine)
        })
    }

    /// These ranks of this communicator as ranks of the whole job.
    fn subset(&self, ranks: impl IntoIterator<Item = usize>) -> Result<RankSet> {
        let (mut chosen, size, rank) = (RankSet::default(), self.size(), self.rank());
        for member in ranks {
            if member >= size {
                return Err(error!(
                    InvalidArgument,
                    "process_set: rank {member} is out of range for a communicator of size {size}"
                ));
            } else if chosen.contains(member) {
                return Err(error!(InvalidArgument, "process_set: rank {member} is listed twice"));
            }
            chosen.insert(member);
        }
        if !chosen.contains(rank) {
            return Err(error!(
                InvalidArgument,
                "process_set of {chosen}: rank {rank} is not in it. Only a set's members make it"
            ));
        }
        Ok(self
            .0
            .ranks
            .iter()
            .enumerate()
            .filter(|(member, _)| chosen.contains(*member))
            .map(|(_, rank)| rank)
            .collect())
    }

    /// The caller must wait for the result, or pass it through [`nudged`](Self::nudged).
    fn request<T>(
        &self,
        name: Result<Name>,
        effect: impl FnOnce(&Result<Reply>) + Send + 'static,
        finish: impl FnOnce(Reply) -> T + Send + Sync + 'static,
    ) -> Pending<T, ()> {
        let (driver, scope) = (self.0.engine.driver.clone(), &self.0.place.scope);
        let completion = Completion::new(Mutex::new(Some(())));
        let submitted = name.and_then(|name| {
            let descriptor = Descriptor::control(scope.id, name);
            let request = Request::new(scope.rank, descriptor, Extents::new(), None);
            driver.submit(
                scope,
                request,
                Operation::new(Operands::default(), None, completion.clone()).with_effect(effect),
            )
        });
        if let Err(error) = submitted {
            completion.complete(Err(error));
        }
        Pending::new(completion, driver, Submitted::default(), |_| (), |reply, ()| finish(reply))
    }

    fn nudged<T>(&self, pending: T) -> T {
        self.0.engine.driver.nudge();
        pending
    }
}
