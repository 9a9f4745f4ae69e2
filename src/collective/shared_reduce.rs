//! Allreduce of buffers that all participants map. Each folds its share of all of them in place,
//! in rank order, and says when it has. Nothing is staged.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use smallvec::SmallVec;

use super::Team;
use super::partition::even_share;
use crate::error::{Error, Result};
use crate::reduce::{Operand, Reduction};
use crate::transport::{Step, drive};

/// How much of each buffer is folded between two turns of the engine.
const STEP_BYTES: usize = 256 << 10;

pub(crate) struct SharedTensor {
    reduction: Reduction,
    buffers: SmallVec<[NonNull<u8>; 4]>,
    bytes: usize,
}

// SAFETY: the constructor's contract does not depend on the thread.
unsafe impl Send for SharedTensor {}
// SAFETY: as above, and a shared reference gives access to nothing.
unsafe impl Sync for SharedTensor {}

impl SharedTensor {
    /// `buffers` has each participant's, and `reduction` must be plain.
    ///
    /// # Safety
    ///
    /// While this exists, each must point to `bytes` writable bytes which nothing uses but this
    /// algorithm, on the participants of this batch.
    pub unsafe fn new(
        reduction: Reduction,
        buffers: SmallVec<[NonNull<u8>; 4]>,
        bytes: usize,
    ) -> Self {
        Self { reduction, buffers, bytes }
    }
}

pub(crate) async fn run(team: Team<'_>, tensors: &[SharedTensor]) -> Result<()> {
    let (ranks, me) = (&team.lineup.ranks, team.lineup.me);
    let mut steps = tensors.iter().flat_map(|tensor| {
        let size = tensor.reduction.element_size();
        let share = even_share(tensor.bytes / size, me, ranks.len());
        let (start, end) = (share.start * size, share.end * size);
        (start..end)
            .step_by(STEP_BYTES)
            .map(move |start| (tensor, start, STEP_BYTES.min(end - start)))
    });
    drive(|| {
        let mut folded = 0;
        while folded < STEP_BYTES {
            let Some((tensor, start, len)) = steps.next() else { return Ok(Step::Done) };
            let operand = |buffer: &NonNull<u8>| {
                // SAFETY: the range lies in the buffer, and in a share that is this rank's alone.
                Operand::Update(unsafe {
                    NonNull::slice_from_raw_parts(buffer.add(start), len).as_mut()
                })
            };
            let mut operands: SmallVec<[_; 8]> = tensor.buffers.iter().map(operand).collect();
            tensor.reduction.fold_all(&mut operands);
            folded += len;
        }
        Ok::<_, Error>(Step::Moved)
    })
    .await?;

    // A buffer is finished, and its owner's again, once every peer has said that it is through.
    let peers = ranks.iter().copied().filter(|&rank| rank != ranks[me]);
    let mut links: SmallVec<[_; 3]> =
        team.mesh.shm_links(peers).map(|link| (link, false, false)).collect();
    drive(|| {
        for (link, told, heard) in &mut links {
            if !*told && link.has_room() {
                link.send(0, false, |_| ());
                *told = true;
            }
            if !*heard && link.peek().is_some() {
                link.finish(false);
                *heard = true;
            }
        }
        Ok(Step::new(links.iter().all(|&(_, told, heard)| told && heard), false))
    })
    .await
}
