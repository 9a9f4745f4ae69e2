//! Runs collectives on candle's tensors, and streams their bytes.

use std::cell::Cell;

use candle_core::{
    CpuStorage, Device, InplaceOp1, InplaceOp2, Layout, Result, Storage, Tensor, Var, WithDType,
};

use super::bridge::{Collective, Resizing, from_candle, with_type};
use crate::training::front::Wait;
use crate::training::source::{PIECE_BYTES, Source, elements};
use crate::{Communicator, ReduceOptions, Shaped};

/// A tensor that is to be sent.
pub(super) struct Input {
    pub tensor: Tensor,
    /// Whether no other tensor shares its storage, which candle does not tell.
    pub is_own: bool,
}

impl Input {
    pub fn own(tensor: Tensor) -> Self {
        Self { tensor, is_own: true }
    }

    pub fn shared(tensor: &Tensor) -> Self {
        Self { tensor: tensor.detach(), is_own: false }
    }

    /// The elements of a tensor on the CPU. They are copied only if the storage cannot be taken.
    fn into_vec<T: WithDType>(self) -> Result<Vec<T>> {
        let taken = Take(Cell::new(None));
        if self.is_own {
            self.tensor.inplace_op1(&taken)?;
        }
        taken
            .0
            .into_inner()
            .map_or_else(|| self.tensor.flatten_all()?.to_vec1(), T::cpu_storage_data)
    }
}

/// Moves a tensor's storage out of it, if the tensor is all of that storage, in order.
struct Take(Cell<Option<CpuStorage>>);

impl InplaceOp1 for Take {
    fn name(&self) -> &'static str {
        "take"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let len = match storage {
            CpuStorage::F16(values) => values.len(),
            CpuStorage::BF16(values) => values.len(),
            CpuStorage::F32(values) => values.len(),
            CpuStorage::F64(values) => values.len(),
            _ => return Ok(()),
        };
        if layout.contiguous_offsets() == Some((0, len)) {
            self.0.set(Some(std::mem::replace(storage, CpuStorage::U8(Vec::new()))));
        }
        Ok(())
    }
}

/// Starts a collective, whose result is a new tensor.
pub(super) fn start(
    comm: &Communicator,
    name: &str,
    input: Input,
    op: Collective,
) -> Result<Wait<Tensor>> {
    let tensor = input.tensor.clone();
    match tensor.device().clone() {
        Device::Cuda(_) => cfg_select! {
            feature = "cuda" => super::gpu::start(comm, name, tensor.force_contiguous()?, op),
            _ => Err(no_cuda(name)),
        },
        device => with_type!(tensor, T => {
            let (values, shape) = (input.into_vec::<T>()?, tensor.shape().clone());
            let pending = op.start(comm, name, Shaped::new(values, shape.dims()));
            Ok(Box::new(move || from_candle(Tensor::from_vec(pending.wait()?.into_inner(), shape, &device))))
        }),
    }
}

/// Whether a collective on a tensor of this size should be a blocking call. Copies of all large tensors
/// at once would need fresh pages in each step, and those cost more than the collectives do. Small
/// tensors gain more from being started together and fused.
pub(super) fn should_block(whole: &Tensor) -> bool {
    whole.device().is_cpu() && whole.elem_count() * whole.dtype().size_in_bytes() >= 1 << 20
}

/// Runs a reducescatter on the flattened storage of `tensor`, which must be on the CPU, and blocks until it
/// has ended. The result has `len` elements.
pub(super) fn reducescatter(
    comm: &Communicator,
    name: &str,
    tensor: &Tensor,
    len: usize,
    options: ReduceOptions,
) -> Result<Wait<Tensor>> {
    let flat = tensor.detach().flatten_all()?.contiguous()?;
    let (storage, layout) = flat.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { candle_core::bail!("{name:?} is not on the CPU") };
    with_type!(flat, T => {
        let input = &storage.as_slice::<T>()?[layout.start_offset()..][..flat.elem_count()];
        let mut output = vec![T::default(); len];
        let outcome = comm.reducescatter_into(name, input, &mut output, options);
        // The outcome stays an error of ringfuse, so that it keeps its kind.
        Ok(Box::new(move || outcome.and_then(|()| from_candle(Tensor::from_vec(output, len, &Device::Cpu)))))
    })
}

/// Gathers the ranks' shares straight into the storage of `whole`, which must be on the CPU.
pub(super) fn allgather_into(
    comm: &Communicator,
    name: &str,
    share: &Tensor,
    whole: &Var,
) -> crate::Result<()> {
    let operation = Allgather { comm, name, outcome: Cell::new(Ok(())) };
    from_candle(whole.inplace_op2(share, &operation))?;
    operation.outcome.into_inner()
}

/// candle lends a variable's storage for writing only to such an operation.
struct Allgather<'a> {
    comm: &'a Communicator,
    name: &'a str,
    /// The outcome stays an error of ringfuse, so that it keeps its kind.
    outcome: Cell<crate::Result<()>>,
}

impl InplaceOp2 for Allgather<'_> {
    fn name(&self) -> &'static str {
        "allgather"
    }

    fn cpu_fwd(
        &self,
        whole: &mut CpuStorage,
        to: &Layout,
        share: &CpuStorage,
        from: &Layout,
    ) -> Result<()> {
        let Some(((start, end), (first, last))) =
            to.contiguous_offsets().zip(from.contiguous_offsets())
        else {
            candle_core::bail!("{:?} is not contiguous", self.name)
        };
        macro_rules! gather {
            ($($dtype:ident)+) => {
                match (whole, share) {
                    $((CpuStorage::$dtype(whole), CpuStorage::$dtype(share)) => {
                        self.comm.allgather_into(self.name, &share[first..last], &mut whole[start..end])
                    })+
                    _ => candle_core::bail!("{:?} has a type that ringfuse does not take", self.name),
                }
            };
        }
        self.outcome.set(gather!(F16 BF16 F32 F64).map(drop));
        Ok(())
    }
}

/// Starts a collective on a flattened copy of `tensor`. The result has `len` elements.
pub(super) fn start_resizing(
    comm: &Communicator,
    name: &str,
    tensor: &Tensor,
    len: usize,
    op: Resizing,
) -> Result<Wait<Tensor>> {
    let flat = tensor.detach().flatten_all()?;
    match flat.device().clone() {
        Device::Cuda(_) => cfg_select! {
            feature = "cuda" => super::gpu::start_resizing(comm, name, flat.force_contiguous()?, len, op),
            _ => Err(no_cuda(name)),
        },
        device => with_type!(flat, T => {
            let values = flat.to_vec1::<T>()?;
            let wait: Wait<Vec<T>> = match op {
                Resizing::Reducescatter(options) => {
                    let pending = comm.reducescatter_async(name, values, options);
                    Box::new(|| Ok(pending.wait()?.into_inner()))
                }
                Resizing::Allgather => {
                    let pending = comm.allgather_async(name, values);
                    Box::new(|| Ok(pending.wait()?.into_inner()))
                }
            };
            Ok(Box::new(move || from_candle(Tensor::from_vec(wait()?, len, &device))))
        }),
    }
}

#[cfg(not(feature = "cuda"))]
fn no_cuda(name: &str) -> candle_core::Error {
    let why = format!("{name:?} is on a GPU, but ringfuse was built without its `cuda` feature");
    candle_core::Error::msg(why)
}

/// Makes a source of the bytes of `tensor`, which copies one piece at a time.
pub(super) fn source(tensor: &Tensor) -> Result<Source<'static>> {
    let (flat, len) = (tensor.detach().flatten_all()?, tensor.elem_count());
    with_type!(tensor, T => {
        const PIECE: usize = PIECE_BYTES / size_of::<T>();
        let piece = move |start: usize| {
            flat.narrow(0, start, PIECE.min(len - start))?.force_contiguous()?.to_vec1::<T>()
        };
        Ok(Box::new(move |sink| {
            let mut pieces = (0..len).step_by(PIECE).map(|start| from_candle(piece(start)));
            pieces.try_for_each(|piece| sink(bytemuck::cast_slice(&piece?)))
        }))
    })
}

/// Overwrites the storage of `tensor`, which must be contiguous, with the bytes of `source`.
pub(super) fn fill(tensor: &Tensor, source: &Source<'_>) -> crate::Result<()> {
    let (flat, mut start) = (from_candle(tensor.detach().flatten_all())?, 0);
    let mut copy = |piece: &[u8]| {
        with_type!(flat, T => {
            let values = elements::<T>(piece);
            flat.slice_set(&Tensor::from_slice(values, values.len(), flat.device())?, 0, start)?;
            start += values.len();
            Ok(())
        })
    };
    source(&mut |piece| from_candle(copy(piece)))
}
