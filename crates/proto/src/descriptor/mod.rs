//! What a rank says about an operation: which operation it is, and what all ranks must agree on.

mod bucket;
mod kind;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::mem::discriminant;
use std::sync::{Arc, LazyLock, OnceLock};

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::kind::Kind;
use crate::{DType, Rank, RankSet, TensorName};

/// The dimensions of a tensor, outermost first. A *row* is one index of dimension 0.
pub type Shape = SmallVec<[usize; 4]>;

/// A hash that is long enough to stand for its value when ranks compare their calls.
pub type Digest = [u8; 16];

pub(crate) fn digest_of(value: &impl Serialize) -> Digest {
    let bytes = postcard::to_stdvec(value).expect("a Vec takes any value");
    *blake3::hash(&bytes).as_bytes().first_chunk().expect("the hash has 32 bytes")
}

/// The number of a process set. The coordinator gives the numbers out, and never reuses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SetId(pub u64);

impl SetId {
    /// The set of all ranks of the job.
    pub const WORLD: Self = Self(0);
}

/// What an operation is called within its process set.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Name {
    /// An operation on tensors that the caller has named.
    Tensor(TensorName),
    /// All other operations on tensors. They share this one name, and so match by their order.
    Unnamed,
    Barrier,
    Join,
    /// The creation of a process set of these ranks. Only these ranks take part.
    Set(RankSet),
    /// Sends and receives have no rounds: the coordinator matches them in pairs.
    Send(Envelope),
    Receive(Envelope),
    /// The ranks that have not joined end the join of the others, because they need them for a step.
    Recall,
    /// All buckets share this name, and so match by their order.
    Bucket,
    /// The wait of a closed member that others still need. Only reports have this name.
    Close,
}

impl Name {
    /// Whether this is the name of a send or a receive.
    pub fn is_transfer(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Receive(_))
    }
}

/// What matches a send with a receive. The ranks are those of the whole job, and may be the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Envelope {
    pub to: Rank,
    pub tag: u64,
    /// `None` in a receive from any rank.
    pub from: Option<Rank>,
}

/// For example `from rank 0 to rank 1 with tag 7`.
impl fmt::Display for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { to, tag, from } = self;
        match from {
            Some(from) => write!(f, "from rank {from} to rank {to} with tag {tag}"),
            None => write!(f, "from any rank to rank {to} with tag {tag}"),
        }
    }
}

/// Requests with equal keys match: each rank's first with the others' first, and so on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    pub set: SetId,
    pub name: Name,
}

/// The type and shape of one tensor. In the signature of a [ragged](Kind::is_ragged) collective,
/// the shape is that of one row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorMeta {
    pub dtype: DType,
    pub shape: Shape,
    /// The caller's name for elements that only travel as `dtype`, such as `bool` as `u8`.
    pub alias: Option<Arc<str>>,
}

impl TensorMeta {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), alias: None }
    }

    /// What the caller calls the elements.
    pub fn type_name(&self) -> &dyn fmt::Display {
        match &self.alias {
            Some(alias) => alias,
            None => &self.dtype,
        }
    }

    pub fn bytes(&self) -> usize {
        // The other dimensions of an empty tensor may be too large to multiply.
        self.shape.iter().copied().fold(self.dtype.size(), usize::saturating_mul)
    }
}

/// For example `f32[128, 64]`.
impl fmt::Display for TensorMeta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.type_name(), self.shape)
    }
}

/// Everything about an operation on which the ranks must agree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Signature {
    /// A barrier, a join, a recall or a new process set, which the name describes in full. An unnamed
    /// call with this signature is a barrier that has a place among the unnamed calls.
    Control,
    /// One tensor, or a group of tensors.
    Tensors {
        kind: Kind,
        tensors: SmallVec<[TensorMeta; 1]>,
        on_device: bool,
    },
    /// The rank has refused the call for this reason. A refused call still takes its round, so that
    /// the other ranks fail too and later calls still match.
    Refused(Arc<str>),
    Bucket(Arc<Bucket>),
}

/// No scale is NaN, since such a call is refused.
impl Eq for Signature {}

/// Takes as long for a group as for one tensor, and leaves out what seldom tells calls apart.
impl Hash for Signature {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Control => {}
            Self::Tensors { kind, tensors, .. } => {
                let peer = match *kind {
                    Kind::Send { to, tag } => Some((to, tag)),
                    Kind::Receive { from, tag } => Some((from.unwrap_or(usize::MAX), tag)),
                    _ => kind.root().map(|root| (root, 0)),
                };
                let ends = [tensors.first(), tensors.last()].map(|it| it.map(|it| &it.shape));
                // A program may compute a new scale in each step. Adding zero turns -0 into 0, which it equals.
                let scales = kind
                    .options()
                    .map(|it| [it.prescale, it.postscale].map(|it| (it + 0.0).to_bits()));
                (discriminant(kind), peer, scales, tensors.len(), ends).hash(state);
            }
            Self::Refused(reason) => reason.hash(state),
            Self::Bucket(bucket) => bucket.digest().hash(state),
        }
    }
}

/// The part of a request that stays the same from step to step, and so crosses a link only once.
#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Descriptor {
    pub key: Key,
    pub signature: Signature,
}

impl Descriptor {
    pub fn control(set: SetId, name: Name) -> Arc<Self> {
        Arc::new(Self { key: Key { set, name }, signature: Signature::Control })
    }

    /// Fills the place of a descriptor in a message that is still being decoded.
    pub(crate) fn placeholder() -> Arc<Self> {
        static PLACEHOLDER: LazyLock<Arc<Descriptor>> =
            LazyLock::new(|| Descriptor::control(SetId::WORLD, Name::Barrier));
        PLACEHOLDER.clone()
    }

    pub fn digest(&self) -> Digest {
        digest_of(self)
    }

    #[inline]
    pub fn bucket(&self) -> Option<&Bucket> {
        match &self.signature {
            Signature::Bucket(bucket) => Some(bucket),
            _ => None,
        }
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self.signature, Signature::Tensors { on_device: true, .. })
    }

    /// The size of the call's tensors. For a ragged collective, that counts one row of each.
    pub fn bytes(&self) -> usize {
        let Signature::Tensors { tensors, .. } = &self.signature else { return 0 };
        tensors.iter().map(TensorMeta::bytes).fold(0, usize::saturating_add)
    }

    /// The first call of a bucket. For any other descriptor, that descriptor itself.
    #[inline]
    pub fn first_call(&self) -> &Self {
        self.bucket().map_or(self, |bucket| &bucket.items()[0].descriptor)
    }

    /// How a report refers to the operation. Only their tensors tell unnamed calls apart, so the title of
    /// such a call has its first tensor: `unnamed allreduce of f32[128]`.
    pub fn title(&self) -> String {
        match (&self.key.name, &self.signature) {
            (Name::Unnamed, Signature::Tensors { tensors, .. }) if !tensors.is_empty() => {
                format!("{self} of {}", tensors[0])
            }
            // Once a send is matched, the sender too knows it by the descriptor of the receive.
            (Name::Receive(envelope), _) => format!("transfer {envelope}"),
            _ => self.to_string(),
        }
    }

    /// Roughly the bytes that the descriptor takes in memory, which is more than it takes on a link.
    pub fn footprint(&self) -> usize {
        let name = match &self.key.name {
            Name::Tensor(name) => name.len(),
            Name::Set(ranks) => 8 * ranks.len(),
            _ => 0,
        };
        let signature = match &self.signature {
            Signature::Control => 0,
            Signature::Tensors { tensors, .. } => {
                tensors.iter().map(|tensor| size_of::<TensorMeta>() + 8 * tensor.shape.len()).sum()
            }
            Signature::Refused(reason) => reason.len(),
            Signature::Bucket(bucket) => bucket.footprint(),
        };
        size_of::<Self>() + name + signature
    }
}

/// How messages refer to the operation, for example `allreduce "fc1.weight"`.
impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.key.name, &self.signature) {
            (Name::Tensor(name), Signature::Tensors { kind, .. }) => write!(f, "{kind} {name:?}"),
            (Name::Tensor(name), _) => write!(f, "{name:?}"),
            (Name::Unnamed, Signature::Tensors { kind, .. }) => write!(f, "unnamed {kind}"),
            (Name::Unnamed, Signature::Control) | (Name::Barrier, _) => f.write_str("barrier"),
            (Name::Unnamed, _) => f.write_str("unnamed call"),
            (Name::Join, _) => f.write_str("join"),
            (Name::Close, _) => f.write_str("close"),
            (Name::Recall, _) => f.write_str("recall"),
            (Name::Bucket, Signature::Bucket(bucket)) => {
                write!(f, "the bucket that begins with {}", bucket.items()[0].descriptor)
            }
            (Name::Bucket, _) => f.write_str("bucket"),
            (Name::Set(ranks), _) => write!(f, "process_set of {ranks}"),
            (Name::Send(envelope), _) => write!(f, "send {envelope}"),
            (Name::Receive(envelope), _) => write!(f, "receive {envelope}"),
        }
    }
}

/// One operation of a batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    /// For a transfer between two ranks, this is the descriptor of the receive.
    #[serde(skip, default = "Descriptor::placeholder")]
    pub descriptor: Arc<Descriptor>,
    /// The [`RankArgs::rows`](crate::RankArgs::rows) of all contributors, concatenated in rank
    /// order.
    pub rows: Box<[usize]>,
    /// The [`RankArgs::shared_offsets`](crate::RankArgs::shared_offsets) likewise. Empty unless
    /// every contributor gave its offsets.
    pub shared_offsets: Box<[usize]>,
    /// The [`RankArgs::values`](crate::RankArgs::values) likewise. Empty unless every contributor
    /// gave its values.
    #[serde(with = "serde_bytes")]
    pub values: Box<[u8]>,
    /// The rank that the others waited for.
    pub last: Rank,
}

/// Consecutive calls that a rank requests as one. A descriptor holds it, and it holds those of its calls.
#[derive(Debug)]
pub struct Bucket {
    items: Box<[Item]>,
    bytes: usize,
    footprint: usize,
    digest: Digest,
    /// Made when a single call first meets the bucket.
    names: OnceLock<HashSet<Name>>,
}
