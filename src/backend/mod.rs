//! Runs one batch at a time on the callers' buffers.

mod host;
mod roster;

use smallvec::SmallVec;

pub(crate) use host::Host;

use crate::buffer::{Region, Shape, Storage};

/// This rank's side of one item of a batch.
#[derive(Default)]
pub(crate) struct Operands {
    /// One for each tensor. Allreduce and broadcast leave their result here.
    pub buffers: SmallVec<[Region; 1]>,
    /// One for each tensor of the other operations, once the batch has run.
    pub outputs: Vec<Output>,
}

/// A result whose size differs from its input's.
pub(crate) struct Output {
    pub storage: Storage,
    pub shape: Shape,
    /// The rows from each rank of the process set. Empty for a reducescatter.
    pub counts: Vec<usize>,
}
