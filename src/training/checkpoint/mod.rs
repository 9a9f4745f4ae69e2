//! Sharded checkpoints. `docs/training.md` has the format.

mod folder;
mod manifest;
mod save;
mod stored;

use std::any::TypeId;
use std::fmt::Display;
use std::path::Path;

use safetensors::Dtype;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::save::Checkpoint;
pub use self::stored::StoredCheckpoint;
use crate::error::error;
use crate::{Communicator, Element, Result, bf16, f16};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are stored as they lie in memory");

/// The most of a tensor that is in a buffer of ours at a time.
pub(super) const PIECE_BYTES: usize = 4 << 20;

fn dtype<T: Element>() -> Dtype {
    macro_rules! table {
        ($($type:ty => $dtype:ident),+) => { [$((TypeId::of::<$type>(), Dtype::$dtype)),+] };
    }
    let table = table!(
        f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, i8 => I8, i16 => I16, i32 => I32, i64 => I64,
        u8 => U8, u16 => U16, u32 => U32, u64 => U64
    );
    table.iter().find(|(id, _)| *id == TypeId::of::<T>()).expect("these are all the elements").1
}

/// Every rank's value. If any has failed, all get the error of the lowest.
fn pool<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    own: Result<T, String>,
) -> Result<Vec<T>> {
    let text = serde_json::to_vec(&own).expect("names and numbers are JSON");
    let texts = comm.allgather("ringfuse.checkpoint", &text)?;
    if let Some(rank) = texts.counts().iter().position(|&count| count == 0) {
        return Err(error!(Joined, "a checkpoint needs all ranks, but rank {rank} has joined"));
    }
    let all =
        serde_json::Deserializer::from_slice(texts.as_slice()).into_iter::<Result<T, String>>();
    all.map(|value| {
        value.expect("every rank runs this version").map_err(|why| error!(Checkpoint, "{why}"))
    })
    .collect()
}

/// Puts the file in front of a reason.
fn about<E: Display>(path: &Path) -> impl Fn(E) -> String {
    move |why| format!("{}: {why}", path.display())
}
