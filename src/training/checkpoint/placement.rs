//! Which ranks have a tensor of a checkpoint.

use std::ops::Range;

use proto::limits;
use serde::{Deserialize, Serialize};

use crate::Communicator;
use crate::collective::row_share;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::training) enum Placement {
    /// All ranks have the same tensor.
    Replicated,
    /// Only one rank has the tensor, and any rank may want to load it.
    Unique,
    /// Only one rank has the tensor, and only the owner of this key loads it.
    Owned(Key),
    /// Each of `size` ranks has a tensor of this kind, and this is the one of `rank`. In a job of any
    /// size, rank `r` loads the one of rank `r % size`.
    Local { rank: usize, size: usize },
    /// In a commit, a local tensor that another rank has too, and that only that rank passes on.
    Duplicate,
    /// The tensor has the same number of values for each of a parameter's `weights`. This rank has only
    /// the values for the weights in `own`.
    Share { weights: usize, own: Range<usize> },
}

/// Determines which rank owns a thing, in a job of any size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::training) enum Key {
    /// Numbers are dealt to the ranks in turn, as the parts of an embedding table are.
    Number(usize),
    /// Each rank owns an equally long run of the positions `0..total`.
    Position { position: usize, total: usize },
}

impl Key {
    pub fn owner(self, size: usize) -> usize {
        match self {
            Self::Number(number) => number % size,
            Self::Position { position, total } => (position * size / total.max(1)).min(size - 1),
        }
    }
}

impl Placement {
    /// Whether its numbers make sense. The other methods rely on that.
    pub fn is_valid(&self) -> bool {
        match self {
            Self::Owned(Key::Position { position, .. }) => *position < limits::TENSOR_BYTES,
            Self::Local { rank, size } => rank < size && *size <= limits::RANKS,
            Self::Share { weights, own } => own.start <= own.end && own.end <= *weights,
            _ => true,
        }
    }

    /// Whether this rank of `comm` is one that should have the tensor.
    pub fn belongs_on(&self, comm: &Communicator) -> bool {
        match self {
            Self::Replicated | Self::Unique | Self::Duplicate => true,
            Self::Local { rank, size } => (*rank, *size) == (comm.rank(), comm.size()),
            Self::Owned(key) => key.owner(comm.size()) == comm.rank(),
            Self::Share { weights, own } => *own == row_share(*weights, comm.rank(), comm.size()),
        }
    }

    /// The bytes that this rank has, of a tensor of `total` bytes.
    pub fn bytes(&self, total: usize) -> Range<usize> {
        let Self::Share { weights, own } = self else { return 0..total };
        let per_weight = total.checked_div(*weights).unwrap_or(0);
        own.start * per_weight..own.end * per_weight
    }
}
