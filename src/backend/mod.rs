//! Runs one batch at a time on the callers' buffers.

#[cfg_attr(not(feature = "cuda"), path = "gpu/absent.rs")]
pub(crate) mod gpu;
mod host;
mod roster;
mod shared;

use smallvec::SmallVec;

pub(crate) use host::Host;

use crate::buffer::{Region, Shape, Storage};
use crate::collective::row_share;
use crate::protocol::{Batch, Item, Kind, Rank};

/// One rank's side of one item of a host batch.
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

/// The shape and counts of each [`Output`] that `rank` gets.
fn result_shapes<'a>(
    batch: &'a Batch,
    item: &'a Item,
    rank: Rank,
) -> impl Iterator<Item = (Shape, Vec<usize>)> + 'a {
    let (kind, _, shapes) = item.signature();
    let (place, size) = (batch.set.position(rank), batch.set.len());
    let shaped =
        |rows: usize, row: &[usize]| std::iter::once(rows).chain(row.iter().copied()).collect();
    let gathered = move |rows: &mut dyn Iterator<Item = usize>, row| {
        let mut counts = vec![0; size];
        for (contributor, rows) in batch.contributors.iter().zip(rows) {
            counts[batch.set.position(contributor)] = rows;
        }
        (shaped(counts.iter().sum(), row), counts)
    };
    shapes.iter().enumerate().filter_map(move |(index, shape)| match kind {
        Kind::Allreduce(_) | Kind::Broadcast { .. } => None,
        Kind::Reducescatter(_) => {
            Some((shaped(row_share(shape[0], place, size).len(), &shape[1..]), Vec::new()))
        }
        Kind::Allgather => Some(gathered(&mut item.gathered_rows(index), shape)),
        Kind::Alltoall => {
            Some(gathered(&mut item.extents.iter().copied().skip(place).step_by(size), shape))
        }
    })
}
