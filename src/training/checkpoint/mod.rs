//! Checkpoints to which each rank writes a file of its own, its *shard*, and commits of an
//! elastic job, which keep the same tensors in memory.
//!
//! `docs/checkpoints.md` describes the format. The children of this module report an error as a plain
//! string, because the error of one rank has to be sent to all the others.

mod bundle;
mod choice;
mod claim;
mod commits;
mod folder;
mod holder;
mod index;
mod manifest;
mod placement;
mod save;
mod snapshot;
mod stored;
mod tensor;

use std::fmt::Display;
use std::path::Path;

use safetensors::Dtype;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::commits::{Commits, Origin, Restored};
pub(super) use self::placement::{Key, Placement};
pub use self::save::Checkpoint;
pub use self::stored::StoredCheckpoint;
use super::agreement::allgather_json;
use crate::erased::DType;
use crate::error::error;
use crate::{Communicator, Result};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are stored as they lie in memory");

/// Each type of element, with safetensors' name for it.
const TYPES: [(DType, Dtype); 12] = [
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
];

fn stored_type(dtype: DType) -> Dtype {
    TYPES.iter().find(|(ours, _)| *ours == dtype).expect("these are all the elements").1
}

/// The size of a tensor, or `None` if it overflows.
fn tensor_bytes(dtype: Dtype, shape: &[usize]) -> Option<usize> {
    shape.iter().copied().try_fold(dtype.bitsize() / 8, usize::checked_mul)
}

/// Returns the value of each rank, in rank order. If any rank has an error instead, all ranks get
/// the error of the lowest such rank. So the ranks fail together, and none is left waiting.
fn allgather_results<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    own: Result<T, String>,
) -> Result<Vec<T>> {
    let all = allgather_json(comm, "ringfuse.checkpoint", &own)?;
    if let Some(rank) = all.iter().position(Option::is_none) {
        return Err(error!(Joined, "a checkpoint needs all ranks, but rank {rank} has joined"));
    }
    all.into_iter().flatten().map(|it| it.map_err(|why| error!(Checkpoint, "{why}"))).collect()
}

/// Runs `work` on rank 0, and gives its result to all ranks.
fn on_rank_zero<T: Serialize + DeserializeOwned + Default>(
    comm: &Communicator,
    work: impl FnOnce() -> Result<T, String>,
) -> Result<T> {
    let own = if comm.rank() == 0 { work() } else { Ok(T::default()) };
    Ok(allgather_results(comm, own)?.swap_remove(0))
}

/// Returns a function that puts `path` in front of an error message.
fn with_path<E: Display>(path: &Path) -> impl Fn(E) -> String {
    move |why| format!("{}: {why}", path.display())
}
