//! Allreduce, reducescatter and reduce: the choice of an algorithm, and a file for each algorithm.
//!
//! | File | Used for |
//! |---|---|
//! | `within_host` | Participants that are all on one host |
//! | `shared_buffers` | Tensors in memory that all participants map |
//! | `ring` | Much data between hosts, and every reducescatter and reduce between hosts |
//! | `few_hops` | Little data between hosts |
//! | `two_level` | Several hosts, of which at least one has several participants |
//! | `all_values` | A rank that has the values of all ranks, from shared slots or from the decision |
//! | `adasum` | `ReduceOp::Adasum` |
//!
//! Read `partition` first. It says how the tensors are cut up, and defines the words for the cuts.

pub(super) mod adasum;
pub(super) mod all_values;
mod few_hops;
pub(super) mod partition;
mod ring;
pub(super) mod shared_buffers;
mod two_level;
mod window;
mod within_host;

use self::partition::{Partition, Shares, Tensor};
use super::Context;
use crate::config::small_allreduce::ONE_HOP_BYTES;
use crate::error::Result;

/// Within a host, tensors are not cut into shares if each owner can have at least this many whole ones.
const TENSORS_PER_OWNER: usize = 16;

/// Reduces each tensor over all participants, and gives every participant the whole result.
///
/// The topology alone fixes the order of summation. The size of a batch chooses only between
/// algorithms that follow the same order, so fusion never changes a result.
pub(crate) async fn allreduce(context: Context<'_>, tensors: &mut [Tensor<'_>]) -> Result<()> {
    let even = Shares::Even { owners: context.len() };
    if context.topology.is_on_one_host() {
        let bytes: usize = tensors.iter().map(Tensor::wire_bytes).sum();
        let bounds;
        let shares = if bytes * (context.len() - 1) <= ONE_HOP_BYTES {
            Shares::Whole
        } else if tensors
            .iter()
            .all(|it| it.wire_bytes() * TENSORS_PER_OWNER * context.len() <= bytes)
        {
            bounds = even_bounds(tensors, bytes, context.len());
            Shares::Tensors { bounds: &bounds }
        } else {
            even
        };
        within_host::run(context, Partition { tensors, shares }).await
    } else if context.topology.has_two_levels() {
        Box::pin(two_level::run(context, tensors)).await
    } else {
        Box::pin(few_hops::run_or_use_ring(context, Partition { tensors, shares: even })).await
    }
}

/// Reduces each tensor over all participants, and gives each participant its own rows of the
/// result. `set_ranks` has each participant's rank within the process set, which has `size` ranks.
pub(crate) async fn reducescatter(
    context: Context<'_>,
    tensors: &mut [Tensor<'_>],
    set_ranks: &[usize],
    size: usize,
) -> Result<()> {
    reduce_to_owners(context, Partition { tensors, shares: Shares::Rows { set_ranks, size } }).await
}

/// Reduces each tensor over all participants, and gives the result to the one whose index is `root`.
pub(crate) async fn reduce(
    context: Context<'_>,
    tensors: &mut [Tensor<'_>],
    root: usize,
) -> Result<()> {
    reduce_to_owners(context, Partition { tensors, shares: Shares::Root(root) }).await
}

async fn reduce_to_owners(context: Context<'_>, partition: Partition<'_, '_>) -> Result<()> {
    if context.topology.is_on_one_host() {
        within_host::run(context, partition).await
    } else {
        ring::run(context, partition).await
    }
}

/// The bounds for [`Shares::Tensors`] that give each owner about as many of the tensors' `bytes`.
fn even_bounds(tensors: &[Tensor<'_>], bytes: usize, owners: usize) -> Vec<usize> {
    let mut bounds = Vec::with_capacity(owners + 1);
    let mut before = 0;
    for (index, tensor) in tensors.iter().enumerate() {
        if bounds.len() < owners && before * owners >= bytes * bounds.len() {
            bounds.push(index);
        }
        before += tensor.wire_bytes();
    }
    bounds.resize(owners + 1, tensors.len());
    bounds
}
