//! What members say to each other. `D` is how a message refers to a descriptor: in memory by
//! pointer, and on a link by a number (see [`codec`](super::codec)).

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{
    Bulletin, Clique, Descriptor, Directive, Extents, Kind, Rank, RankSet, SetId, Signature, Trace,
};
use crate::buffer::Shape;
use crate::element::DType;
use crate::error::Error;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message<D = Arc<Descriptor>> {
    /// Travels up.
    Request(Request<D>),
    /// Travels up: the rank will submit nothing more to this set or to those made from it.
    Leave {
        rank: Rank,
        set: SetId,
    },
    /// Travels up, at each tick for which it holds: a caller of this rank has long been waiting for
    /// a decision.
    Blocked(Rank),
    /// Travels up.
    Bulletin(Clique, Bulletin),
    /// Travels down.
    Decision(Decision<D>),
    /// Travels down: whether to record the decisions that follow for the timeline.
    Record(bool),
    /// Travels up.
    Trace(Trace<D>),
    /// Travels up, in answer to `Record(false)`: the subtree has sent all its traces.
    Recorded,
    /// Travels everywhere: the job is over, for this reason.
    Abort(#[serde(with = "mirror::error")] Error),
    Heartbeat,
    /// A child's last message once its subtree is done, and the parent's answer.
    Goodbye,
}

/// A rank's statement that it is ready for an operation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Request<D = Arc<Descriptor>> {
    pub rank: Rank,
    /// The ranks that said the same before it, if a [relay](super::relay) has merged them.
    pub earlier: RankSet,
    pub descriptor: D,
    pub details: Vec<Detail>,
}

/// That part of a request in which ranks may differ. Most requests have none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Detail {
    pub rank: Rank,
    pub extents: Extents,
    pub device: Option<u16>,
}

/// One place in the global order. It answers the oldest open request of each key that it names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Decision<D = Arc<Descriptor>> {
    Run(Box<Batch<D>>),
    /// An operation that ends without moving data.
    Settle {
        ranks: RankSet,
        descriptor: D,
        verdict: Verdict,
        last: Rank,
    },
    Clique(Clique, Directive),
}

/// Operations of one kind on one process set, fused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Batch<D = Arc<Descriptor>> {
    /// The ranks of the process set.
    pub set: RankSet,
    /// Those of them that take part. The others have joined.
    pub contributors: RankSet,
    /// `None` on the host.
    pub clique: Option<Clique>,
    pub items: SmallVec<[Item<D>; 1]>,
    /// The size of its tensors, after gathering.
    pub bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Item<D = Arc<Descriptor>> {
    pub descriptor: D,
    /// The contributors' extents, one after the other in rank order.
    pub extents: Extents,
    /// The rank that the others waited for.
    pub last: Rank,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    /// All have reached the barrier.
    Released,
    /// All have joined. `last` is a rank within the process set.
    Joined {
        last: usize,
    },
    SetMade(SetId),
    Failed(#[serde(with = "mirror::error")] Error),
}

impl Request {
    /// `device` is which of its host's devices has the tensors, if they are on one.
    pub fn new(
        rank: Rank,
        descriptor: Arc<Descriptor>,
        extents: Extents,
        device: Option<u16>,
    ) -> Self {
        let has_detail = !extents.is_empty() || device.is_some();
        let details = if has_detail { vec![Detail { rank, extents, device }] } else { Vec::new() };
        Self { rank, earlier: RankSet::default(), descriptor, details }
    }

    pub(super) fn ranks(&self) -> RankSet {
        let mut ranks = self.earlier.clone();
        ranks.insert(self.rank);
        ranks
    }

    pub(super) fn count(&self) -> usize {
        self.earlier.len() + 1
    }

    /// Takes in a request of other ranks for the same turn, which came before this one.
    pub(super) fn follow(&mut self, mut held: Self) {
        held.earlier.insert(held.rank);
        self.earlier.add(&held.earlier);
        held.details.append(&mut self.details);
        self.details = held.details;
    }
}

impl Item {
    pub fn signature(&self) -> (&Kind, DType, &[Shape]) {
        match &self.descriptor.signature {
            Signature::Tensors { kind, dtype, shapes, .. } => (kind, *dtype, shapes),
            _ => unreachable!("only tensors are batched"),
        }
    }

    /// Each contributor's rows of one tensor of an allgather.
    pub fn gathered_rows(&self, tensor: usize) -> impl Iterator<Item = usize> {
        self.extents.iter().copied().skip(tensor).step_by(self.signature().2.len())
    }
}

impl<D> Batch<D> {
    /// The contributors and, on devices, the ranks of their clique that have joined.
    pub fn participants(&self) -> &RankSet {
        self.clique.as_ref().map_or(&self.contributors, |clique| &clique.ranks)
    }
}

impl<D> Decision<D> {
    /// The ranks that must act on it.
    pub fn ranks(&self) -> &RankSet {
        match self {
            Self::Run(batch) => batch.participants(),
            Self::Clique(clique, _) => &clique.ranks,
            Self::Settle { ranks, .. } => ranks,
        }
    }
}

impl<D> Message<D> {
    /// Replaces each descriptor, in the order in which they are sent.
    pub(super) fn try_map<T, E>(
        self,
        mut f: impl FnMut(D) -> Result<T, E>,
    ) -> Result<Message<T>, E> {
        Ok(match self {
            Self::Request(Request { rank, earlier, descriptor, details }) => {
                Message::Request(Request { rank, earlier, descriptor: f(descriptor)?, details })
            }
            Self::Decision(Decision::Run(batch)) => {
                let Batch { set, contributors, clique, items: old, bytes } = *batch;
                let mut items = SmallVec::with_capacity(old.len());
                for Item { descriptor, extents, last } in old {
                    items.push(Item { descriptor: f(descriptor)?, extents, last });
                }
                Message::Decision(Decision::Run(Box::new(Batch {
                    set,
                    contributors,
                    clique,
                    items,
                    bytes,
                })))
            }
            Self::Decision(Decision::Settle { ranks, descriptor, verdict, last }) => {
                let descriptor = f(descriptor)?;
                Message::Decision(Decision::Settle { ranks, descriptor, verdict, last })
            }
            Self::Trace(trace) => Message::Trace(trace.try_map(f)?),
            Self::Record(on) => Message::Record(on),
            Self::Recorded => Message::Recorded,
            Self::Blocked(rank) => Message::Blocked(rank),
            Self::Decision(Decision::Clique(clique, directive)) => {
                Message::Decision(Decision::Clique(clique, directive))
            }
            Self::Bulletin(clique, bulletin) => Message::Bulletin(clique, bulletin),
            Self::Leave { rank, set } => Message::Leave { rank, set },
            Self::Abort(cause) => Message::Abort(cause),
            Self::Heartbeat => Message::Heartbeat,
            Self::Goodbye => Message::Goodbye,
        })
    }
}

/// How public types are sent. Deriving serde's traits on the types themselves would make the wire
/// format a part of the public API.
pub(super) mod mirror {
    use serde::{Deserialize, Serialize};

    use crate::op;

    #[derive(Serialize, Deserialize)]
    #[serde(remote = "op::ReduceOptions")]
    pub struct ReduceOptions {
        #[serde(with = "ReduceOp")]
        op: op::ReduceOp,
        prescale: f64,
        postscale: f64,
        #[serde(with = "Compression")]
        compression: op::Compression,
        #[serde(with = "Divisor")]
        divisor: op::Divisor,
    }

    #[derive(Serialize, Deserialize)]
    #[serde(remote = "op::ReduceOp")]
    enum ReduceOp {
        Sum,
        Average,
        Min,
        Max,
        Product,
        Adasum,
    }

    #[derive(Serialize, Deserialize)]
    #[serde(remote = "op::Compression")]
    enum Compression {
        None,
        F16,
        Bf16,
    }

    #[derive(Serialize, Deserialize)]
    #[serde(remote = "op::Divisor")]
    enum Divisor {
        Size,
        Active,
    }

    pub mod error {
        use serde::{Deserialize, Deserializer, Serialize, Serializer};

        use crate::error::{Error, ErrorKind};

        #[derive(Serialize, Deserialize)]
        #[serde(remote = "ErrorKind")]
        enum Kind {
            InvalidArgument,
            Mismatch,
            Joined,
            PeerExited,
            Closed,
            Config,
            Startup,
            PeerLost,
            Stalled,
            System,
            Device,
            Checkpoint,
            Superseded,
        }

        #[derive(Serialize, Deserialize)]
        struct Fields(#[serde(with = "Kind")] ErrorKind, String);

        pub fn serialize<S: Serializer>(error: &Error, serializer: S) -> Result<S::Ok, S::Error> {
            Fields(error.kind(), error.message().to_owned()).serialize(serializer)
        }

        pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Error, D::Error> {
            Fields::deserialize(deserializer).map(|Fields(kind, message)| Error::new(kind, message))
        }
    }
}
