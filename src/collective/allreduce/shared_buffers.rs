//! Allreduce of buffers that all participants have mapped. Nothing is copied.
//!
//! Each participant reduces its share of every tensor in rank order. It reads that share from the
//! buffers of all participants, and writes the result back to all of them.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use kernels::{Operand, Reduction};
use smallvec::SmallVec;

use super::partition::even_share;
use crate::collective::Context;
use crate::error::{Error, Result};
use crate::transport::{Step, drive};

/// The algorithm yields to the engine after reducing about this many bytes of each buffer.
const STEP_BYTES: usize = 256 << 10;

/// One tensor, as the addresses at which this process maps each participant's buffer.
pub(crate) struct SharedTensor {
    reduction: Reduction,
    buffers: SmallVec<[NonNull<u8>; 4]>,
    bytes: usize,
}

// SAFETY: the contract of `SharedTensor::new` does not depend on the thread.
unsafe impl Send for SharedTensor {}
// SAFETY: the contract does not depend on the thread, and no method gives access to the buffers.
unsafe impl Sync for SharedTensor {}

impl SharedTensor {
    /// `buffers` has an address for each participant. [`Reduction::is_plain`] must hold.
    ///
    /// # Safety
    ///
    /// For as long as the tensor exists, each address must point to `bytes` writable bytes. Nothing
    /// may use those bytes but this algorithm, run by the participants of this batch.
    pub unsafe fn new(
        reduction: Reduction,
        buffers: SmallVec<[NonNull<u8>; 4]>,
        bytes: usize,
    ) -> Self {
        Self { reduction, buffers, bytes }
    }
}

/// Replaces the values in all buffers of each tensor with their reduction.
pub(crate) async fn allreduce_shared(
    mut context: Context<'_>,
    tensors: &[SharedTensor],
) -> Result<()> {
    let ranks = &context.topology.ranks;
    let me = context.topology.me;
    let mut steps = tensors.iter().flat_map(|tensor| {
        let size = tensor.reduction.element_size();
        let share = even_share(tensor.bytes / size, me, ranks.len());
        let (start, end) = (share.start * size, share.end * size);
        (start..end).step_by(STEP_BYTES).map(move |at| (tensor, at, STEP_BYTES.min(end - at)))
    });
    drive(|| {
        let mut reduced = 0;
        while reduced < STEP_BYTES {
            let Some((tensor, start, len)) = steps.next() else { return Ok(Step::Done) };
            let operand = |buffer: &NonNull<u8>| {
                // SAFETY: the range lies within the buffer, and within this rank's share, which no
                // other participant touches.
                Operand::Update(unsafe {
                    NonNull::slice_from_raw_parts(buffer.add(start), len).as_mut()
                })
            };
            let mut operands: SmallVec<[_; 8]> = tensor.buffers.iter().map(operand).collect();
            tensor.reduction.reduce_all(&mut operands);
            reduced += len;
        }
        Ok::<_, Error>(Step::Moved)
    })
    .await?;

    // Peers write to this rank's buffers too, so those cannot go back to the caller yet.
    context.barrier_within_host().await
}
