//! Passes candle's GPU tensors to NCCL, without a copy through the host.
#![allow(unsafe_code)]

use candle_core::{CudaStorage, Result, Storage, Tensor, bail};
use cudarc::driver::{CudaSlice, DevicePtr};

use super::bridge::{Collective, Resizing, with_type};
use crate::cuda::Foreign;
use crate::training::front::Wait;
use crate::{Communicator, Shaped};

/// `CudaStorage` has a method `as_cuda_slice` only when candle is built with its own `cuda`
/// feature. That feature needs NVIDIA's compiler, so ringfuse leaves it to the program to turn it
/// on. This trait lets the code below compile without it. If candle's method exists, Rust prefers
/// that one.
#[allow(dead_code)]
trait WithoutCuda {
    fn as_cuda_slice<T>(&self) -> Result<&CudaSlice<T>> {
        bail!("candle was built without its `cuda` feature")
    }
}

impl WithoutCuda for CudaStorage {}

/// Makes a buffer of the storage of `$tensor`, which no other tensor may share.
macro_rules! lend {
    ($tensor:ident, $T:ty, $name:expr) => {{
        let (storage, _) = $tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { bail!("{:?} is not on a GPU", $name) };
        let slice = storage.as_cuda_slice::<$T>()?;
        let (address, _) = slice.device_ptr(slice.stream());
        let (len, stream) = ($tensor.elem_count(), slice.stream().clone());
        // SAFETY: the clone of the tensor keeps the elements alive, and candle frees them in stream
        // order. The caller gets the tensor only after its stream has been made to wait for the
        // operation, and no other tensor shares the storage.
        unsafe { Foreign::<$T>::new(address, len, stream, $tensor.clone()) }
    }};
}

/// Starts a collective in place. `tensor` must be contiguous, and must not share its storage.
pub(super) fn start(
    comm: &Communicator,
    name: &str,
    tensor: Tensor,
    op: Collective,
) -> Result<Wait<Tensor>> {
    with_type!(tensor, T => {
        let pending = op.start(comm, name, Shaped::new(lend!(tensor, T, name), tensor.dims()));
        Ok(Box::new(move || pending.wait_on_stream().map(|_| tensor)))
    })
}

/// Starts a collective whose result has `len` elements. `input` must be contiguous, and must not share
/// its storage.
pub(super) fn start_resizing(
    comm: &Communicator,
    name: &str,
    input: Tensor,
    len: usize,
    op: Resizing,
) -> Result<Wait<Tensor>> {
    let output = Tensor::zeros(len, input.dtype(), input.device())?;
    with_type!(input, T => {
        let (from, to) = (lend!(input, T, name), lend!(output, T, name));
        Ok(match op {
            Resizing::Reducescatter(options) => {
                let pending = comm.reducescatter_into_async(name, from, to, options);
                Box::new(move || pending.wait_on_stream().map(|_| output))
            }
            Resizing::Allgather => {
                let pending = comm.allgather_into_async(name, from, to);
                Box::new(move || pending.wait_on_stream().map(|_| output))
            }
        })
    })
}
