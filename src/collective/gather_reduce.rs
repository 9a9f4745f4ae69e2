//! Allreduce of a small batch between hosts, in log2(n) hops where the ring takes 2 (n - 1).
//!
//! Everyone gathers everyone's wire values, and then does all the ring's folds itself, in the ring's
//! order. So the result has the same bits.

use super::exchange::Block;
use super::partition::{Chunk, Cursor, Partition};
use super::{Team, aligned, allgather};
use crate::error::Result;
use crate::reduce::Operand;

/// `bytes` is the size of all tensors on the wire, which is not 0.
pub(super) async fn run(
    team: Team<'_>,
    mut partition: Partition<'_, '_>,
    bytes: usize,
) -> Result<()> {
    let Team { mesh, lineup, scratch, stages } = team;
    let size = lineup.ranks.len();
    let segment = |owner| partition.take_chunk(&mut Cursor::start(owner), bytes);
    let segments: Vec<Chunk> = (0..size).map(segment).collect();
    let mut blocks: Vec<Block<'_>> =
        aligned(scratch, size * bytes).chunks_mut(bytes).map(|block| vec![block]).collect();

    let mut start = 0;
    for &segment in &segments {
        partition.encode(segment, &mut blocks[lineup.me][0][start..]);
        start += segment.len;
    }
    allgather::fill(&mut Team { mesh, lineup, scratch: &mut Vec::new(), stages }, &mut blocks)
        .await?;

    let mut start = 0;
    for (owner, &segment) in segments.iter().enumerate() {
        let (first, mut pieces) = ((owner + 1) % size, segment.pieces());
        while let Some(piece) = pieces.next(&partition) {
            let reduction = partition.tensors[piece.tensor].reduction;
            let range = start + piece.bytes.start..start + piece.bytes.end;
            let mut earlier = lineup.weights[first];
            for next in (1..size).map(|hop| (first + hop) % size) {
                let [partial, values] =
                    blocks.get_disjoint_mut([first, next]).expect("they differ");
                let mut operands = [
                    Operand::Update(&mut partial[0][range.clone()]),
                    Operand::Read(&values[0][range.clone()]),
                ];
                reduction.fold_hop(&mut operands, earlier, lineup.weights[next]);
                earlier += lineup.weights[next];
            }
        }
        partition.decode(segment, &blocks[first][0][start..]);
        start += segment.len;
    }
    Ok(())
}
