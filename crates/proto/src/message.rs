//! What members say to each other. "Up" is toward the coordinator, and "down" is away from it.
//!
//! Serde skips the descriptors in a message, because the [`codec`](crate::codec) sends them.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{
    CommCommand, CommEvent, Descriptor, Envelope, Failure, Item, Key, Kind, Name, NcclComm, Query,
    QueryId, Rank, RankSet, Report, SetId, Shape, Signature, TensorMeta, Trace, Verdict, Vote,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Travels up.
    Request(Request),
    /// Travels up. The rank will submit nothing more to this set, or to the sets made from it.
    Leave {
        rank: Rank,
        set: SetId,
        cause: LeaveCause,
    },
    /// Travels up, at each tick at which a caller of this rank has long been waiting for a decision.
    Blocked(Rank),
    /// Travels up, at each tick at which a caller or a task has long been waiting for this transfer of
    /// the rank.
    Awaits(Rank, Key),
    /// Travels up, at each tick at which an operation of the rank is past its own timeout.
    Overdue(Box<Overdue>),
    /// Travels up, at each tick at which a caller waits for a send that has no room for its copy.
    NoRoom(Box<NoRoom>),
    /// Travels up. The member of this rank has run so many more of the batches that it paces, in host
    /// memory and on devices.
    Ran(Rank, [usize; 2]),
    /// Travels up.
    CommEvent(NcclComm, CommEvent),
    /// Travels down.
    Decision(Decision),
    /// Travels up.
    Vote(Box<Vote>),
    /// Travels down.
    Verdict(Verdict),
    /// Travels down, and says whether the decisions that follow are recorded for the timeline.
    Record(bool),
    /// Travels up.
    Trace(Trace),
    /// Travels up in answer to `Record(false)`, when the subtree has sent all its traces.
    Recorded,
    /// Travels away from the member that asks.
    Query(Box<Query>),
    /// Travels toward the member that has asked.
    Answer(QueryId, Box<Report>),
    /// Travels down, just before the `Abort` for a stall that these ranks have caused by hanging.
    Hung(RankSet),
    /// Travels in every direction. The job is over, for this reason.
    Abort(Failure),
    Heartbeat,
    /// A child's last message, once its subtree is done. The parent answers with the same message.
    Goodbye,
}

/// Why a rank leaves a process set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LeaveCause {
    Close,
    /// A panic has dropped the set. The job goes on if the program catches the panic.
    Panic,
    /// The program is handling this error, which the ranks that need this one are told.
    Error(Arc<str>),
}

/// An operation that has not ended within the timeout that its caller has given it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overdue {
    pub rank: Rank,
    pub key: Key,
    /// How a report refers to the operation.
    pub title: String,
    pub timeout: Duration,
    /// Whether the rank is running a batch whose data has stopped moving.
    pub is_stuck: bool,
}

/// A queued send whose caller waits, because the rank's outbox has no room to copy it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NoRoom {
    pub rank: Rank,
    pub key: Key,
    /// How many older sends of that key are queued.
    pub position: usize,
    /// How many sends of the rank are queued. It has no other send that has not ended.
    pub queued: usize,
}

/// A rank's statement that it is ready for an operation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub rank: Rank,
    /// The ranks that made the same request earlier, if a relay has merged theirs into this one.
    pub earlier: RankSet,
    #[serde(skip, default = "Descriptor::placeholder")]
    pub descriptor: Arc<Descriptor>,
    /// One entry for each of those ranks that has any arguments of its own. Most have none.
    pub args: Vec<(Rank, RankArgs)>,
}

/// The arguments of a call in which ranks may differ. A list is empty where it does not apply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankArgs {
    /// The rows that the rank sends: for each tensor of a gather or allgather, or to each rank in an alltoall.
    pub rows: Vec<usize>,
    /// For each tensor of a ragged collective, how many rows fit into the caller's output.
    pub capacities: Vec<usize>,
    /// If all the rank's tensors are in shared buffers, their offsets in the host's shared heap.
    pub shared_offsets: Vec<usize>,
    /// The wire values of a small allreduce between hosts, if they travel with the request.
    #[serde(with = "serde_bytes")]
    pub values: Box<[u8]>,
    /// The GPU of the rank's host that holds the tensors.
    pub device: Option<u16>,
    pub launch: LaunchMode,
    pub parts: Option<Box<Parts>>,
}

/// How an operation on GPUs gets onto its streams. In any mode but the first, it has a batch to itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LaunchMode {
    /// The ranks launch it when they have the decision.
    #[default]
    Negotiated,
    /// A rank may launch it before the decision, as a batch of all ranks. A rank that has joined must
    /// therefore make the same calls of NCCL as if it had not.
    Ahead,
    /// It becomes part of a CUDA graph on every rank.
    Captured,
}

/// The shapes of a ragged collective's parts, from a front whose callers say what they expect of each
/// rank. The coordinator compares them, so that a difference fails on all ranks before any data moves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Parts {
    /// For each tensor of a gather or allgather, or for each receiver of an alltoall.
    pub sent: Vec<Shape>,
    /// For each tensor, what this rank expects of each rank. Empty if it receives nothing.
    pub expected: Vec<Shape>,
}

/// One place in the global order. A decision answers the oldest open request of each of its keys,
/// unless its outcome gives a position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Decision {
    Run(Batch),
    /// An operation ends without moving data, because it has none or because it has failed.
    Control {
        ranks: RankSet,
        #[serde(skip, default = "Descriptor::placeholder")]
        descriptor: Arc<Descriptor>,
        outcome: Outcome,
        /// The rank that the others waited for.
        last: Rank,
    },
    NcclComm(NcclComm, CommCommand),
}

/// Operations of one kind on one process set, whose data moves together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// The ranks of the process set.
    pub set: RankSet,
    /// The ranks of the set that have submitted the operations. The others have joined, unless the
    /// batch consists of transfers. Those are all between the same two ranks, in either direction.
    /// A rank's transfer to itself is a batch of its own, with two items: the send, then the receive.
    pub contributors: RankSet,
    /// `None` for tensors in host memory.
    pub nccl_comm: Option<NcclComm>,
    pub launch: LaunchMode,
    pub items: Items,
    /// The size of the tensors. A ragged collective counts the rows of all ranks.
    pub bytes: usize,
}

/// The operations of a batch. Those of a bucket travel as one item, which has the bucket's descriptor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Items(pub(crate) SmallVec<[Item; 1]>);

/// How an operation ends that moves no data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    BarrierPassed,
    /// All ranks have joined. `last` has the newest weights, and is a rank within the process set.
    Joined {
        last: usize,
    },
    SetCreated(SetId),
    /// No receive matches the send yet. This is the one outcome that does not end its operation: a
    /// later decision answers the send again.
    SendQueued,
    /// The receive that matches the send has failed, which is no error for the sender.
    SendDropped,
    /// Answers a [`NoRoom`]: the queued send at this position has failed.
    SendRefused {
        position: usize,
        cause: Failure,
    },
    Failed(Failure),
    /// Answers a recall, and each join that the recall ends. `by` is the lowest of the ranks that have
    /// asked for the recall, as a rank within the process set.
    Recalled {
        by: usize,
    },
}

impl RankArgs {
    /// Whether there is no argument, other than perhaps the device.
    #[inline]
    pub fn is_only_device(&self) -> bool {
        let Self { rows, capacities, shared_offsets, values, launch, parts, device: _ } = self;
        [rows, capacities, shared_offsets].iter().all(|list| list.is_empty())
            && values.is_empty()
            && *launch == LaunchMode::Negotiated
            && parts.is_none()
    }
}

impl Request {
    #[inline]
    pub fn new(rank: Rank, descriptor: Arc<Descriptor>, args: RankArgs) -> Self {
        let has_args = args.device.is_some() || !args.is_only_device();
        let args = if has_args { vec![(rank, args)] } else { Vec::new() };
        Self { rank, earlier: RankSet::default(), descriptor, args }
    }

    pub(crate) fn ranks(&self) -> RankSet {
        let mut ranks = self.earlier.clone();
        ranks.insert(self.rank);
        ranks
    }

    pub(crate) fn count(&self) -> usize {
        self.earlier.len() + 1
    }

    /// Takes in a request that other ranks made earlier for the same round.
    pub(crate) fn merge(&mut self, mut earlier: Self) {
        self.earlier.add(&earlier.ranks());
        earlier.args.append(&mut self.args);
        self.args = earlier.args;
    }
}

impl Items {
    /// The item that stands for all operations, if the batch is a bucket.
    #[inline]
    pub fn as_bucket(&self) -> Option<&Item> {
        self.0.first().filter(|item| item.descriptor.bucket().is_some())
    }
}

impl Deref for Items {
    type Target = [Item];

    #[inline]
    fn deref(&self) -> &[Item] {
        self.0.first().and_then(|item| item.descriptor.bucket()).map_or(&self.0, |it| it.items())
    }
}

impl<'a> IntoIterator for &'a Items {
    type Item = &'a Item;
    type IntoIter = std::slice::Iter<'a, Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl Item {
    /// An operation whose ranks have no arguments of their own.
    pub(crate) fn new(descriptor: Arc<Descriptor>, last: Rank) -> Self {
        Self {
            descriptor,
            rows: Box::default(),
            shared_offsets: Box::default(),
            values: Box::default(),
            last,
        }
    }

    /// Roughly the bytes that the item takes in a message, if its descriptor must be spelt out.
    pub(crate) fn footprint(&self) -> usize {
        let numbers = self.rows.len() + self.shared_offsets.len();
        self.descriptor.footprint() + 8 * numbers + self.values.len()
    }

    pub fn signature(&self) -> (&Kind, &[TensorMeta]) {
        match &self.descriptor.signature {
            Signature::Tensors { kind, tensors, .. } => (kind, tensors),
            _ => unreachable!("only tensors are batched"),
        }
    }

    /// The rank that receives, if the item has the descriptor of a receive.
    pub fn receiver(&self) -> Option<Rank> {
        match self.descriptor.key.name {
            Name::Receive(envelope) => Some(envelope.to),
            _ => None,
        }
    }

    /// The key of the request of `rank` that the item answers.
    #[inline]
    pub fn key_for(&self, rank: Rank) -> Cow<'_, Key> {
        match &self.descriptor.key {
            &Key { set, name: Name::Receive(envelope) } if envelope.to != rank => {
                let name = Name::Send(Envelope { from: Some(rank), ..envelope });
                Cow::Owned(Key { set, name })
            }
            key => Cow::Borrowed(key),
        }
    }

    /// The rows of one tensor that each contributor sends to the rank at `position` of a process set
    /// of `size` ranks. This is for a ragged collective.
    pub fn rows_to(
        &self,
        position: usize,
        size: usize,
        tensor: usize,
    ) -> impl Iterator<Item = usize> {
        let (first, stride) = match self.signature() {
            (Kind::Alltoall, _) => (position, size),
            (_, tensors) => (tensor, tensors.len()),
        };
        self.rows.iter().copied().skip(first).step_by(stride)
    }
}

impl Batch {
    /// The batch that one of these operations gets when it is repeated in the mode [`LaunchMode::Ahead`].
    pub fn ahead(&self, item: &Item) -> Self {
        Self {
            set: self.set.clone(),
            contributors: self.contributors.clone(),
            nccl_comm: self.nccl_comm.clone(),
            launch: LaunchMode::Ahead,
            items: Items([item.clone()].into()),
            bytes: item.descriptor.bytes(),
        }
    }

    /// Whether no further operation can be fused into the batch.
    pub(crate) fn is_whole(&self) -> bool {
        self.launch != LaunchMode::Negotiated || self.items.as_bucket().is_some()
    }

    /// The ranks that must run the batch. On GPUs these are all ranks of the NCCL communicator, even
    /// those that have joined.
    pub fn participants(&self) -> &RankSet {
        self.nccl_comm.as_ref().map_or(&self.contributors, |comm| &comm.ranks)
    }

    /// In a batch of transfers, the rank at the other end from `rank`, which may be `rank` itself.
    pub fn peer_of(&self, rank: Rank) -> Rank {
        self.contributors.iter().find(|&other| other != rank).unwrap_or(rank)
    }
}

impl Decision {
    /// The ranks that must act on the decision.
    pub fn ranks(&self) -> &RankSet {
        match self {
            Self::Run(batch) => batch.participants(),
            Self::NcclComm(comm, _) => &comm.ranks,
            Self::Control { ranks, .. } => ranks,
        }
    }
}

impl Message {
    /// Calls `visit` on each descriptor in the message, in a fixed order, until a call fails.
    pub(crate) fn visit_descriptors<E>(
        &mut self,
        mut visit: impl FnMut(&mut Arc<Descriptor>) -> Result<(), E>,
    ) -> Result<(), E> {
        match self {
            Self::Request(Request { descriptor, .. })
            | Self::Decision(Decision::Control { descriptor, .. }) => visit(descriptor),
            Self::Decision(Decision::Run(batch)) => {
                batch.items.0.iter_mut().try_for_each(|item| visit(&mut item.descriptor))
            }
            Self::Trace(trace) => {
                trace.operations.iter_mut().try_for_each(|entry| visit(&mut entry.descriptor))
            }
            _ => Ok(()),
        }
    }
}
