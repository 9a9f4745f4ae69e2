//! Broadcast down a tree. The data travels in chunks, so that all levels of the tree work at once.
//!
//! Little data takes a wide tree, which has few hops. Much data takes a chain, in which no
//! participant sends a byte twice.

use super::Context;
use super::alltoall::{PairwiseSends, Parts};
use crate::error::Result;

const CHUNK_BYTES: usize = 256 << 10;
/// The number of children of each participant in the wide tree.
const FAN_OUT: usize = 4;

/// Fills `tensors` with the values of the participant whose index is `root`.
pub(crate) async fn broadcast(
    mut context: Context<'_>,
    root: usize,
    tensors: Parts<'_>,
) -> Result<()> {
    let bytes: usize = tensors.iter().map(|tensor| tensor.len()).sum();
    let width = if bytes <= CHUNK_BYTES { FAN_OUT } else { 1 };
    let size = context.len();
    // Nodes number the tree level by level. The root is node 0.
    let node = (context.topology.me + size - root) % size;
    let participant = |node: usize| (root + node) % size;
    let parent = node.checked_sub(1).map(|node| participant(node / width));
    let children = (node * width + 1..size.min(node * width + 1 + width)).map(participant);
    context.connect(parent.into_iter().chain(children.clone())).await?;

    let mut parts = tensors.into_iter().flat_map(|tensor| tensor.chunks_mut(CHUNK_BYTES));
    let mut arrived = Parts::new();
    // Each pass receives the next chunk while it forwards the one that arrived before.
    loop {
        let mut chunk = Parts::new();
        let mut chunk_bytes = 0;
        while chunk_bytes < CHUNK_BYTES
            && let Some(part) = parts.next()
        {
            chunk_bytes += part.len();
            chunk.push(part);
        }
        let mut pairwise = PairwiseSends::default();
        children.clone().for_each(|child| pairwise.send(child, &arrived));
        if let Some(parent) = parent {
            pairwise.receive(parent, &mut chunk);
        }
        pairwise.run(&mut context).await?;
        if chunk.is_empty() {
            return Ok(());
        }
        arrived = chunk;
    }
}
