//! The coordinator's record of NCCL communicators: which ranks share one, on which GPUs, and when a
//! batch has ended on all of them.
//!
//! The coordinator creates and destroys NCCL communicators at places in the global order, so that
//! all members do so together and between the same two batches.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::{Rank, RankSet, SetId};

/// Each NCCL communicator takes GPU memory. If a rank needs more than this many in one process set,
/// its least recently used one is destroyed. Its latest one of the largest size is spared, since other
/// ranks may be launching ahead on that.
const PER_SET: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NcclCommId(u64);

/// An NCCL communicator: some ranks of one process set, each on one particular GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NcclComm {
    pub id: NcclCommId,
    pub ranks: RankSet,
}

/// What the coordinator tells the members of an NCCL communicator.
///
/// `UniqueId` and `Confirm` have no place in the global order. Members are waiting for them, so
/// they overtake the decisions that the coordinator is holding back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CommCommand {
    /// Holds each rank's GPU, in rank order.
    Create(Vec<u16>),
    /// The communicator gets no more batches. `Destroy` follows when all its ranks have answered with
    /// [`CommEvent::Retired`], so that it comes after every batch that one of them has launched ahead.
    Retire,
    Destroy,
    /// The `ncclUniqueId` that every rank needs to finish creating the communicator.
    UniqueId(Vec<u8>),
    /// The oldest unconfirmed batch has ended well on all ranks.
    Confirm,
}

/// What a member tells the coordinator about an NCCL communicator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CommEvent {
    /// The communicator's first rank has made this `ncclUniqueId`.
    UniqueId(Vec<u8>),
    /// The communicator's n-th batch has ended on these ranks, and they had not aborted.
    BatchDone { batch: u64, ranks: RankSet },
    /// What these ranks have launched ahead has been decided, and they launch no more so until `Destroy`.
    Retired(RankSet),
}

/// Which communicator a batch takes, if several have its contributors on their GPUs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fit {
    /// One with no other ranks, which would then have to take part.
    Exact,
    Smallest,
    Largest,
}

#[derive(Default)]
pub(crate) struct NcclComms {
    /// Each set's communicators with the GPUs of their ranks. The most recently used comes last.
    of_set: HashMap<SetId, Vec<(NcclComm, Vec<u16>)>>,
    created: u64,
    /// For each event that some ranks have reported, the others. It is the end of a batch, or for `None`
    /// the communicator's retirement.
    awaited: HashMap<(NcclCommId, Option<u64>), RankSet>,
}

impl NcclComms {
    /// A communicator that has the contributors on these GPUs. `order` gets the commands that must
    /// come before its use.
    ///
    /// An existing communicator may also contain ranks that have joined, which is far cheaper than
    /// creating a new one whenever a rank joins. A new communicator contains only the contributors,
    /// so a rank that has never used a GPU does not need one.
    pub fn choose(
        &mut self,
        set: SetId,
        contributors: &RankSet,
        devices: Vec<u16>,
        fit: Fit,
        mut order: impl FnMut(NcclComm, CommCommand),
    ) -> NcclComm {
        let known = self.of_set.entry(set).or_default();
        let fits = |(NcclComm { ranks, .. }, theirs): &(NcclComm, Vec<u16>)| {
            let mut wanted = contributors.iter().zip(&devices);
            wanted.all(|(rank, &device)| {
                ranks.contains(rank) && theirs[ranks.position(rank)] == device
            }) && (fit != Fit::Exact || ranks == contributors)
        };
        let fitting = (0..known.len()).filter(|&index| fits(&known[index]));
        let size = |&index: &usize| known[index].1.len();
        let best =
            if fit == Fit::Largest { fitting.max_by_key(size) } else { fitting.min_by_key(size) };
        let chosen = best.map(|index| known.remove(index)).unwrap_or_else(|| {
            for rank in contributors.iter() {
                let own = (0..known.len()).filter(|&index| known[index].0.ranks.contains(rank));
                let largest = own.clone().max_by_key(|&index| known[index].1.len());
                let oldest = own.clone().find(|&index| Some(index) != largest);
                if let Some(oldest) = oldest.filter(|_| own.count() == PER_SET) {
                    order(known.remove(oldest).0, CommCommand::Retire);
                }
            }
            self.created += 1;
            let comm = NcclComm { id: NcclCommId(self.created), ranks: contributors.clone() };
            order(comm.clone(), CommCommand::Create(devices.clone()));
            (comm, devices)
        });
        known.push_mut(chosen).0.clone()
    }

    /// Removes and returns the set's communicators that contain a rank of `left` which `is_done`.
    pub fn release(
        &mut self,
        set: SetId,
        left: &RankSet,
        is_done: impl Fn(Rank) -> bool,
    ) -> Vec<NcclComm> {
        let known = self.of_set.entry(set).or_default();
        let released =
            known.extract_if(.., |(comm, _)| comm.ranks.intersection(left).iter().any(&is_done));
        let released = released.map(|(comm, _)| comm).collect();
        if known.is_empty() {
            self.of_set.remove(&set);
        }
        released
    }

    /// Returns what the communicator's members must be told, if anything.
    ///
    /// An aborted NCCL kernel stops waiting for its peers but goes on sending, so a peer's kernel
    /// can end without an error and leave garbage. That is why a batch is confirmed only when it has
    /// ended on every rank.
    pub fn handle_event(&mut self, comm: &NcclComm, event: CommEvent) -> Option<CommCommand> {
        let (batch, ranks, command) = match event {
            CommEvent::UniqueId(id) => return Some(CommCommand::UniqueId(id)),
            CommEvent::BatchDone { batch, ranks } => (Some(batch), ranks, CommCommand::Confirm),
            CommEvent::Retired(ranks) => (None, ranks, CommCommand::Destroy),
        };
        let others = self.awaited.remove(&(comm.id, batch));
        let others = others.as_ref().unwrap_or(&comm.ranks).difference(&ranks);
        if others.is_empty() {
            return Some(command);
        }
        self.awaited.insert((comm.id, batch), others);
        None
    }
}
