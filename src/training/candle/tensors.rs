//! candle's tensors in collectives and in checkpoints.

use std::io;

use candle_core::{DType, Result, Tensor, bail};

use super::variables::ours;
use crate::training::checkpoint::PIECE_BYTES;
use crate::training::stepper::Reducing;
use crate::training::{Checkpoint, StoredCheckpoint};
use crate::{BufferMut, Communicator, Pending, ReduceOptions, Shaped, bf16, f16};

/// Runs `$body` with `$T` as the tensor's element type.
macro_rules! with_type {
    ($tensor:expr, $T:ident => $body:expr) => {
        with_type!($tensor, $T => $body; U8 u8, U32 u32, I16 i16, I32 i32, I64 i64, BF16 bf16, F16 f16, F32 f32, F64 f64)
    };
    ($tensor:expr, $T:ident => $body:expr; $($dtype:ident $type:ty),+) => {
        match $tensor.dtype() {
            $(DType::$dtype => {
                type $T = $type;
                $body
            })+
            other => bail!("ringfuse takes no tensors of {other:?}"),
        }
    };
}
#[cfg(feature = "cuda")]
pub(super) use with_type;

#[derive(Clone, Copy)]
pub(super) enum Call {
    Allreduce(ReduceOptions),
    Broadcast { root: usize },
}

impl Call {
    pub fn start<B: BufferMut + Send + 'static>(
        self,
        comm: &Communicator,
        name: &str,
        buffer: B,
    ) -> Pending<B> {
        match self {
            Self::Allreduce(options) => comm.allreduce_async(name, buffer, options),
            Self::Broadcast { root } => comm.broadcast_async(name, buffer, root),
        }
    }
}

/// It works on a copy, since other tensors may share the storage.
pub(super) fn start(
    comm: &Communicator,
    name: &str,
    tensor: &Tensor,
    call: Call,
) -> Result<Reducing<Tensor>> {
    let (tensor, shape, device) =
        (tensor.detach(), tensor.shape().clone(), tensor.device().clone());
    if device.is_cuda() {
        return super::device::start(comm, name, tensor.force_contiguous()?, call);
    }
    with_type!(tensor, T => {
        let pending = call.start(comm, name, Shaped::new(tensor.flatten_all()?.to_vec1::<T>()?, shape.dims()));
        Ok(Box::new(move || ours(Tensor::from_vec(pending.wait()?.into_inner(), shape, &device))))
    })
}

pub(super) fn save(checkpoint: &mut Checkpoint<'_>, name: String, tensor: Tensor) -> Result<()> {
    let (flat, len) = (tensor.flatten_all()?, tensor.elem_count());
    with_type!(tensor, T => {
        const PIECE: usize = PIECE_BYTES / size_of::<T>();
        let piece = move |start: usize| flat.narrow(0, start, PIECE.min(len - start))?.force_contiguous()?.to_vec1::<T>();
        checkpoint.add::<T>(name, tensor.dims(), len, true, Box::new(move |sink| {
            (0..len).step_by(PIECE).try_for_each(|start| sink(bytemuck::cast_slice(&piece(start).map_err(io::Error::other)?)))
        }));
        Ok(())
    })
}

pub(super) fn expect(stored: &StoredCheckpoint, name: &str, tensor: &Tensor) -> Result<()> {
    with_type!(tensor, T => Ok(stored.expect::<T>(name, tensor.dims())?))
}

/// Overwrites the storage of a contiguous tensor.
pub(super) fn load(stored: &StoredCheckpoint, name: &str, tensor: &Tensor) -> Result<()> {
    let (flat, mut start) = (tensor.flatten_all()?, 0);
    with_type!(tensor, T => Ok(stored.read_pieces::<T>(name, |piece| {
        start += piece.len();
        let values = Tensor::from_slice(piece, piece.len(), tensor.device());
        values.and_then(|values| flat.slice_set(&values, 0, start - piece.len())).map_err(io::Error::other)
    })?))
}
