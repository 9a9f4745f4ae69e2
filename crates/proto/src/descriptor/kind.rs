//! The operations that move data.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{ReduceOptions, mirror};

/// An operation that moves data, with the arguments on which all ranks must agree. Roots and peers
/// are ranks within the process set.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Allreduce(#[serde(with = "mirror::ReduceOptions")] ReduceOptions),
    Reducescatter(#[serde(with = "mirror::ReduceOptions")] ReduceOptions),
    Allgather,
    Broadcast {
        root: usize,
    },
    Alltoall,
    Reduce {
        #[serde(with = "mirror::ReduceOptions")]
        options: ReduceOptions,
        root: usize,
    },
    Gather {
        root: usize,
    },
    /// Its tensor is the part that one rank gets.
    Scatter {
        root: usize,
    },
    Send {
        to: usize,
        tag: u64,
    },
    /// `from` is `None` for a receive from any rank.
    Receive {
        from: Option<usize>,
        tag: u64,
    },
}

impl Kind {
    pub fn options(&self) -> Option<&ReduceOptions> {
        match self {
            Self::Allreduce(options)
            | Self::Reducescatter(options)
            | Self::Reduce { options, .. } => Some(options),
            _ => None,
        }
    }

    pub fn root(&self) -> Option<usize> {
        match *self {
            Self::Broadcast { root }
            | Self::Reduce { root, .. }
            | Self::Gather { root }
            | Self::Scatter { root } => Some(root),
            _ => None,
        }
    }

    /// Whether this is a send or a receive, and not a collective.
    pub fn is_transfer(&self) -> bool {
        matches!(self, Self::Send { .. } | Self::Receive { .. })
    }

    /// Whether the rank that has this number within the process set gets any elements.
    pub fn has_result_on(&self, rank: usize) -> bool {
        match *self {
            Self::Reduce { root, .. } | Self::Gather { root } => rank == root,
            Self::Send { .. } => false,
            _ => true,
        }
    }

    /// Whether ranks may differ in their number of rows.
    pub fn is_ragged(&self) -> bool {
        matches!(self, Self::Allgather | Self::Alltoall | Self::Gather { .. })
    }

    /// Whether a result has the shape of the call's tensor, and so can replace its elements.
    pub fn keeps_shape(&self) -> bool {
        !(self.is_ragged() || matches!(self, Self::Reducescatter(_)))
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
            Self::Reduce { .. } => "reduce",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Send { .. } => "send",
            Self::Receive { .. } => "receive",
        })
    }
}
