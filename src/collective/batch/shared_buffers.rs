//! Runs the operations whose inputs are in shared buffers on all ranks. It finds every rank's tensors in
//! the host's shared heap, and uses them where they lie.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use kernels::{Operand, Reduction};
use proto::{Batch, Item, Kind, Rank, ReduceOp, ReduceOptions};
use smallvec::SmallVec;

use super::operands::{Operands, Reshaped};
use crate::buffer::Regions;
use crate::collective::{self, Context, SharedTensor, alltoall::copy, row_share};
use crate::error::{Result, error};
use crate::sys::HeapView;
use crate::transport::yield_now;

/// A reducescatter yields to the engine after it has made this many bytes of its result.
const STEP_BYTES: usize = 256 << 10;

/// Whether all contributors have given their offsets, and the wire values are the elements themselves.
pub(super) fn is_direct(batch: &Batch, item: &Item) -> bool {
    let (kind, metas) = item.signature();
    let is_plain = |options: &ReduceOptions| {
        let reduction =
            |dtype| Reduction::new(dtype, options, batch.contributors.len(), batch.set.len());
        options.op != ReduceOp::Adasum && metas.iter().all(|meta| reduction(meta.dtype).is_plain())
    };
    !item.shared_offsets.is_empty() && kind.options().is_none_or(is_plain)
}

fn map(heap: &mut HeapView, item: &Item, offset: usize, len: usize) -> Result<()> {
    let failure = |why| error!(System, "{}: cannot map a shared buffer: {why}", item.descriptor);
    heap.map_range(offset, len).map_err(failure)
}

/// Each operation comes with a reduction and this rank's memory for each of its tensors.
pub(super) async fn allreduce(
    context: Context<'_>,
    heap: &mut HeapView,
    operations: &mut [(&Item, Vec<Reduction>, &mut [Regions])],
) -> Result<()> {
    for (item, _, own) in &*operations {
        for (&offset, tensor) in item.shared_offsets.iter().zip(own.iter().cycle()) {
            map(heap, item, offset, tensor.input.len())?;
        }
    }
    let mut tensors = Vec::new();
    for (item, reductions, own) in operations {
        for (index, Regions { input, .. }) in own.iter().enumerate() {
            let offsets = item.shared_offsets.iter().skip(index).step_by(own.len()).enumerate();
            let starts = offsets.map(|(participant, &offset)| {
                if participant == context.topology.me {
                    input.start()
                } else {
                    heap.at(offset, input.len())
                }
            });
            // SAFETY: each rank has lent its buffer, of this agreed size, from its request until it has
            // heard that all ranks have finished. If its job fails first, it gives the pages up. `heap`
            // is borrowed, and so stays mapped, until the tensors are dropped.
            tensors.push(unsafe {
                SharedTensor::new(reductions[index], starts.collect(), input.len())
            });
        }
    }
    collective::allreduce_shared(context, &tensors).await
}

/// Runs the direct operations in a batch of reducescatters, allgathers or broadcasts, in which each rank
/// only reads the others' buffers.
pub(super) async fn read_from_peers(
    mut context: Context<'_>,
    heap: &mut HeapView,
    (batch, rank): (&Batch, Rank),
    operands: &mut [Operands],
) -> Result<()> {
    for (item, operands) in batch.items.iter().zip(operands).filter(|(_, it)| it.is_direct) {
        let (kind, metas) = item.signature();
        // For each contributor, a length and an offset for each tensor.
        let len = |index: usize| {
            metas[index % metas.len()].bytes() * item.rows.get(index).copied().unwrap_or(1)
        };
        for (index, &offset) in item.shared_offsets.iter().enumerate() {
            map(heap, item, offset, len(index))?;
        }
        let heap = &*heap;
        let input_of = |contributor: usize, tensor: usize| {
            let index = contributor * metas.len() + tensor;
            let start = heap.at(item.shared_offsets[index], len(index));
            // SAFETY: the range stays mapped while `heap` is borrowed. Its rank has lent it for reading until
            // the barrier below. If that rank's job fails first, its later writes go to private copies. The
            // one input that is written to is a broadcast's on a rank other than the root, which nobody reads.
            unsafe { NonNull::slice_from_raw_parts(start, len(index)).as_ref() }
        };
        if let Kind::Broadcast { root } = *kind {
            let root = batch.set.nth(root).expect("the root is in the set");
            for (index, tensor) in operands.tensors.iter_mut().enumerate().filter(|_| root != rank)
            {
                let from = input_of(batch.contributors.position(root), index);
                copy(from, tensor.input.bytes_mut()).await;
            }
            continue;
        }
        for (index, tensor) in operands.prepare(batch, item, rank)?.into_iter().enumerate() {
            let Reshaped { meta, mut output, .. } = tensor;
            let inputs = (0..batch.contributors.len()).map(|from| input_of(from, index));
            let inputs: SmallVec<[_; 8]> = inputs.collect();
            let Some(options) = kind.options() else {
                for input in inputs {
                    copy(input, output.split_off_mut(..input.len()).expect("it has room")).await;
                }
                continue;
            };
            let reduction = Reduction::new(meta.dtype, options, inputs.len(), batch.set.len());
            let rows = row_share(meta.shape[0], batch.set.position(rank), batch.set.len());
            let first = rows.start * meta.bytes().checked_div(meta.shape[0]).unwrap_or(0);
            for (start, result) in (first..).step_by(STEP_BYTES).zip(output.chunks_mut(STEP_BYTES))
            {
                let values =
                    inputs.iter().map(|input| Operand::Read(&input[start..][..result.len()]));
                let mut operands: SmallVec<[_; 8]> = values.collect();
                operands.push(Operand::Write(result));
                reduction.reduce_all(&mut operands);
                yield_now().await;
            }
        }
    }
    context.barrier_within_host().await
}
