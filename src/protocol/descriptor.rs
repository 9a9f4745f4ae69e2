//! What a rank says about an operation: which one it is, and what all ranks must agree on.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::RankSet;
use super::message::mirror;
use crate::buffer::Shape;
use crate::element::DType;
use crate::op::ReduceOptions;

/// A process set. The coordinator numbers them, and never reuses a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct SetId(pub u64);

impl SetId {
    pub const WORLD: Self = Self(0);
}

/// A tensor's name with its hash. A request is looked up several times on its way, and this keeps
/// those lookups from fetching the text.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Arc<str>", into = "Arc<str>")]
pub(crate) struct Label {
    hash: u64,
    text: Arc<str>,
}

impl From<&str> for Label {
    fn from(text: &str) -> Self {
        Arc::<str>::from(text).into()
    }
}

impl From<Arc<str>> for Label {
    fn from(text: Arc<str>) -> Self {
        Self { hash: FixedState::default().hash_one(&text), text }
    }
}

impl From<Label> for Arc<str> {
    fn from(label: Label) -> Self {
        label.text
    }
}

impl Deref for Label {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl PartialEq for Label {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.text, &other.text) || self.text == other.text
    }
}

impl Eq for Label {}

impl Hash for Label {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Name {
    Tensor(Label),
    Barrier,
    Join,
    /// The making of a process set of these ranks. Only they take part.
    Set(RankSet),
}

/// Requests with equal keys match, first with first and second with second.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Key {
    pub set: SetId,
    pub name: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Allreduce(#[serde(with = "mirror::ReduceOptions")] ReduceOptions),
    Reducescatter(#[serde(with = "mirror::ReduceOptions")] ReduceOptions),
    Allgather,
    /// The root is a rank within the process set.
    Broadcast {
        root: usize,
    },
    Alltoall,
}

impl Kind {
    pub fn options(&self) -> Option<&ReduceOptions> {
        match self {
            Self::Allreduce(options) | Self::Reducescatter(options) => Some(options),
            _ => None,
        }
    }

    /// Whether ranks may differ in dimension 0, which then is an extent and not in the signature.
    pub fn is_ragged(&self) -> bool {
        matches!(self, Self::Allgather | Self::Alltoall)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Allreduce(_) => "allreduce",
            Self::Reducescatter(_) => "reducescatter",
            Self::Allgather => "allgather",
            Self::Broadcast { .. } => "broadcast",
            Self::Alltoall => "alltoall",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Signature {
    /// The name says it all: a barrier, a join or a new process set.
    Control,
    /// One tensor, or a group of them.
    Tensors { kind: Kind, dtype: DType, shapes: SmallVec<[Shape; 1]>, on_device: bool },
    /// The rank refused the call for this reason. The call takes its turn all the same, so that
    /// the other ranks fail too and later calls stay aligned.
    Refused(Arc<str>),
}

/// Row counts in which ranks may differ: one for each tensor of an allgather, or one for each
/// destination of an alltoall. An allreduce of shared buffers has their addresses here.
pub(crate) type Extents = SmallVec<[usize; 2]>;

/// The part of a request that stays the same from step to step, and so is sent only once.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Descriptor {
    pub key: Key,
    pub signature: Signature,
}

/// Scales are finite, since a call with others is refused. `Eq` lets `Arc` compare pointers first.
impl Eq for Descriptor {}

impl Descriptor {
    pub fn control(set: SetId, name: Name) -> Arc<Self> {
        Arc::new(Self { key: Key { set, name }, signature: Signature::Control })
    }

    /// Roughly the bytes that this takes in memory, which is more than it takes on a link.
    pub fn weight(&self) -> usize {
        let name = match &self.key.name {
            Name::Tensor(name) => name.len(),
            Name::Set(ranks) => 8 * ranks.len(),
            Name::Barrier | Name::Join => 0,
        };
        let signature = match &self.signature {
            Signature::Control => 0,
            Signature::Tensors { shapes, .. } => {
                shapes.iter().map(|shape| size_of::<Shape>() + 8 * shape.len()).sum()
            }
            Signature::Refused(reason) => reason.len(),
        };
        size_of::<Self>() + name + signature
    }
}

/// `allreduce "fc1.weight"`, as messages name an operation.
impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.key.name, &self.signature) {
            (Name::Tensor(name), Signature::Tensors { kind, .. }) => write!(f, "{kind} {name:?}"),
            (Name::Tensor(name), _) => write!(f, "{name:?}"),
            (Name::Barrier, _) => f.write_str("barrier"),
            (Name::Join, _) => f.write_str("join"),
            (Name::Set(ranks), _) => write!(f, "process_set of {ranks}"),
        }
    }
}
