//! The operations that have no tensors: barrier, join, recall, and the creation of process sets.

use std::sync::{Arc, OnceLock};

use proto::{Descriptor, Name, RankArgs, RankSet, Signature};

use super::communicator::LeaveGuard;
use super::pending::{CallGuards, IfDropped};
use super::{Communicator, Pending};
use crate::buffer::Owned;
use crate::engine::{Completion, Extras, Operation, Recycled, Reply, is_in_callback};
use crate::error::{Result, error};

/// The result of [`Communicator::join`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Joined {
    last_rank: usize,
    is_recalled: bool,
}

impl Joined {
    /// The rank that has the newest weights. Of the ranks that contributed to the communicator's latest
    /// operation on tensors, it is the one that joined last. If there has been no such operation, it is
    /// the last of all ranks to join.
    pub fn last_rank(&self) -> usize {
        self.last_rank
    }

    /// Whether a [recall](Communicator::recall_async) has ended the join early. `last_rank` is then the
    /// lowest of the ranks that still have work.
    #[doc(hidden)]
    pub fn is_recalled(&self) -> bool {
        self.is_recalled
    }
}

/// # Barrier, join and process sets
impl Communicator {
    /// Returns when every rank has either called `barrier` or [joined](Self::join).
    pub fn barrier(&self) -> Result<()> {
        self.request_barrier(!is_in_callback()).wait()
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn barrier_async(&self) -> Pending<()> {
        self.notify(self.request_barrier(false))
    }

    /// Says that this rank has run out of work, and returns when all ranks have said so. Use it when
    /// ranks have different numbers of batches.
    ///
    /// While this rank waits, it has *joined*. The other ranks' operations then complete without it,
    /// both on this communicator and on the process sets made from it. This rank cannot submit anything
    /// to those meanwhile, but the operations that it submitted earlier still run. When the join ends,
    /// all ranks are active again, so a training loop can join once in every epoch. Each operation says
    /// what it does with a joined rank.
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
        self.notify(self.request_join())
    }

    /// Ends the join of the ranks that have joined on this communicator, because the other ranks need
    /// them for a step. All ranks that have not joined must call this, and get the lowest of them.
    ///
    /// It is for a front whose `join` takes part in that step and then joins again. It is not stable.
    #[doc(hidden)]
    pub fn recall_async(&self) -> Pending<usize, ()> {
        let lowest_active = |reply| match reply {
            Reply::Recalled { by } => by,
            _ => unreachable!("a recall ends in its lowest rank"),
        };
        self.notify(self.request(Ok(Name::Recall), |_| {}, lowest_active))
    }

    /// Creates a *process set*: a communicator of some of this communicator's ranks. The listed ranks
    /// must all call this, and no other rank may.
    ///
    /// The order of `ranks` does not matter: the lowest becomes rank 0 of the set. Sets may overlap,
    /// and ranks may submit to them in different orders. Each call makes a new and independent set, even
    /// of the same ranks. Sets that have no rank in common never wait for each other. Error messages give ranks by their number in the
    /// whole job. The list is what matches this call with the other ranks' calls. So if the list is
    /// refused, the call fails on this rank alone.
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
    #[doc(alias = "new_group", alias = "split", alias = "MPI_Comm_create_group")]
    pub fn process_set(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Self> {
        self.request_set(ranks).wait()
    }

    /// Starts a [`process_set`](Self::process_set).
    pub fn process_set_async(&self, ranks: impl IntoIterator<Item = usize>) -> Pending<Self, ()> {
        self.notify(self.request_set(ranks))
    }

    /// A barrier is `Name::Barrier`, or takes its place among the unnamed calls.
    pub(super) fn submit_barrier(
        &self,
        name: Name,
        completion: Arc<Completion>,
        will_wait: bool,
    ) -> Result<CallGuards> {
        self.engine().driver.check_process()?;
        let name = self.0.names.lock().look_up(name, Signature::Control);
        let mut args = RankArgs::default();
        if !(will_wait && self.try_unnegotiated(&name, &args, &mut [], &completion)) {
            let operation = Operation { completion: Some(completion), ..Operation::default() };
            self.send_request(&name, &mut args, operation, will_wait)?;
        }
        Ok(CallGuards::default())
    }

    fn request_barrier(&self, will_wait: bool) -> Pending<()> {
        let completion = Recycled::new(Owned::new(()));
        let guards = self.submit_barrier(Name::Barrier, completion.share(), will_wait);
        let driver = self.engine().driver.clone();
        Pending::new(completion, driver, guards, IfDropped::of(self.state().rank), |_, _, _| ())
    }

    fn request_join(&self) -> Pending<Joined, ()> {
        let state = self.state().clone();
        // A rank that has joined gets batches for which it has no operation.
        let in_order = self.engine().device_backend().map(|it| it.keep_from_launching_ahead());
        self.request(
            Ok(Name::Join),
            move |_| {
                drop(in_order);
                state.end_join();
            },
            |reply| match reply {
                Reply::Joined { last } => Joined { last_rank: last, is_recalled: false },
                Reply::Recalled { by } => Joined { last_rank: by, is_recalled: true },
                _ => unreachable!("a join ends in its last rank"),
            },
        )
    }

    fn request_set(&self, ranks: impl IntoIterator<Item = usize>) -> Pending<Self, ()> {
        let ranks = self.subset(ranks);
        // The engine makes the guard, so that this rank leaves the new set even if the caller has
        // dropped the handle.
        let guard = Arc::new(OnceLock::new());
        let (slot, parent, driver) =
            (guard.clone(), self.state().clone(), self.engine().driver.clone());
        let make_guard = move |result: &Result<Reply>| {
            if let Ok(Reply::SetCreated(id)) = result {
                slot.get_or_init(|| {
                    Arc::new(LeaveGuard { state: parent.subset(*id).into(), driver })
                });
            }
        };
        let (name, parent) = (ranks.clone().map(Name::Set), self.0.clone());
        self.request(name, make_guard, move |_| {
            let (guard, ranks) = guard.get().zip(ranks.ok()).expect("the set has been created");
            Self::new(guard.clone(), ranks, Some(parent.clone()), parent.engine.clone())
        })
    }

    /// Checks a list of this communicator's ranks, and returns their numbers in the whole job.
    fn subset(&self, ranks: impl IntoIterator<Item = usize>) -> Result<RankSet> {
        let (mut chosen, size, rank) = (RankSet::default(), self.size(), self.rank());
        for listed in ranks {
            if listed >= size {
                return Err(error!(
                    InvalidArgument,
                    "process_set: rank {listed} is out of range for a communicator of size {size}"
                ));
            } else if chosen.contains(listed) {
                return Err(error!(InvalidArgument, "process_set: rank {listed} is listed twice"));
            }
            chosen.insert(listed);
        }
        if !chosen.contains(rank) {
            return Err(error!(
                InvalidArgument,
                "process_set of {chosen}: rank {rank} is not in it. Only a set's members make it"
            ));
        }
        let ranks = self.0.ranks.iter().enumerate();
        Ok(ranks.filter_map(|(local, global)| chosen.contains(local).then_some(global)).collect())
    }

    /// Submits an operation. The caller must wait for it, or pass it through [`notify`](Self::notify).
    fn request<T>(
        &self,
        name: Result<Name>,
        on_finish: impl FnOnce(&Result<Reply>) + Send + 'static,
        finish: impl FnOnce(Reply) -> T + Send + Sync + 'static,
    ) -> Pending<T, ()> {
        let (driver, state) = (self.engine().driver.clone(), self.state());
        let completion = Recycled::new(Owned::new(()));
        let operation = Operation {
            completion: Some(completion.share()),
            rank_in_set: self.rank_in_set(),
            extras: Extras::on_finish(on_finish),
            ..Operation::default()
        };
        let guards = name.and_then(|name| {
            let descriptor = Descriptor::control(state.id, name);
            driver.submit(state, &descriptor, &mut RankArgs::default(), operation, false)
        });
        let guards = guards.map(|()| CallGuards::default());
        Pending::new(completion, driver, guards, IfDropped::of(self.state().rank), |reply, _, _| {
            finish(reply)
        })
    }

    fn notify<T>(&self, pending: T) -> T {
        self.engine().driver.notify();
        self.engine().driver.wait_for_room(self.state().rank, None);
        pending
    }
}
