//! Allreduce of a small batch between hosts. For n participants it takes log2(n) hops, where the
//! ring takes 2 (n - 1).
//!
//! Every participant gathers the wire values of all the others. It then does every step of the
//! ring's reduction itself, in the ring's order, so the result has the same bits as the ring's.

use std::ops::Range;

use kernels::{Operand, Reduction};

use super::partition::{Chunk, Cursor, Partition, Tensor};
use super::ring;
use crate::collective::allgather;
use crate::collective::context::{Context, aligned};
use crate::config::small_allreduce::{FEW_HOPS_BYTES, FEW_HOPS_GATHERED_BYTES};
use crate::error::Result;

/// An allreduce among participants that share no memory. A batch that is too large for this file's
/// algorithm goes to the ring.
pub(super) async fn run_or_use_ring(
    context: Context<'_>,
    partition: Partition<'_, '_>,
) -> Result<()> {
    let bytes: usize = partition.tensors.iter().map(Tensor::wire_bytes).sum();
    if bytes == 0 {
        return Ok(());
    } else if bytes > FEW_HOPS_BYTES || bytes * context.len() > FEW_HOPS_GATHERED_BYTES {
        return ring::run(context, partition).await;
    }
    let Context { mesh, topology, scratch, stages } = context;
    let size = topology.ranks.len();
    let segment = |owner| partition.take_chunk(&mut Cursor::start(owner), bytes);
    let segments: Vec<Chunk> = (0..size).map(segment).collect();
    // Each participant's entry holds its values of all segments, one segment after the other.
    let mut gathered: Vec<_> =
        aligned(scratch, size * bytes).chunks_mut(bytes).map(|values| vec![values]).collect();

    let mut start = 0;
    for &segment in &segments {
        partition.encode(segment, &mut gathered[topology.me][0][start..]);
        start += segment.len;
    }
    let context = Context { mesh, topology, scratch: &mut Vec::new(), stages };
    allgather::allgather(context, &[], &mut gathered).await?;

    let mut gathered: Vec<_> = gathered.into_iter().flatten().collect();
    let mut start = 0;
    for (owner, &segment) in segments.iter().enumerate() {
        let mut pieces = segment.pieces();
        while let Some(piece) = pieces.next(&partition) {
            let tensor = &mut partition.tensors[piece.tensor];
            let counts = &topology.rank_counts;
            let range = start + piece.bytes.start..start + piece.bytes.end;
            let sum = reduce_in_ring_order(tensor.reduction, &mut gathered, counts, owner, &range);
            tensor.decode(&piece, sum);
        }
        start += segment.len;
    }
    Ok(())
}

/// Reduces one `range` of each participant's `values` as the ring does for a share of `owner`, and
/// returns the result. `rank_counts` says how many ranks' values each participant brings.
pub(super) fn reduce_in_ring_order<'a>(
    reduction: Reduction,
    values: &'a mut [&mut [u8]],
    rank_counts: &[usize],
    owner: usize,
    range: &Range<usize>,
) -> &'a [u8] {
    let size = values.len();
    // On the ring, a share starts at the participant after its owner.
    let first = (owner + 1) % size;
    let mut earlier = rank_counts[first];
    for next in (1..size).map(|hop| (first + hop) % size) {
        let [partial, more] = values.get_disjoint_mut([first, next]).expect("they differ");
        let mut operands =
            [Operand::Update(&mut partial[range.clone()]), Operand::Read(&more[range.clone()])];
        reduction.reduce_hop(&mut operands, earlier, rank_counts[next]);
        earlier += rank_counts[next];
    }
    &values[first][range.clone()]
}
