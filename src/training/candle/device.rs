//! candle's GPU tensors, which go to NCCL where they are.
#![allow(unsafe_code)]

use candle_core::{CudaStorage, DType, Result, Storage, Tensor, bail};
use cudarc::driver::{CudaSlice, DevicePtr};

use super::tensors::{Call, with_type};
use crate::cuda::Foreign;
use crate::training::stepper::Reducing;
use crate::{Communicator, Shaped, bf16, f16};

/// candle has a method of this name only with its own `cuda` feature, which needs NVIDIA's compiler
/// and so is the program's to turn on. That method then wins over this one.
#[allow(dead_code)]
trait WithoutCuda {
    fn as_cuda_slice<T>(&self) -> Result<&CudaSlice<T>> {
        bail!("candle was built without its `cuda` feature")
    }
}

impl WithoutCuda for CudaStorage {}

/// `tensor` is contiguous, and nothing else has its storage.
pub(super) fn start(
    comm: &Communicator,
    name: &str,
    tensor: Tensor,
    call: Call,
) -> Result<Reducing<Tensor>> {
    with_type!(tensor, T => {
        let buffer = {
            let (storage, _) = tensor.storage_and_layout();
            let Storage::Cuda(storage) = &*storage else { bail!("{name:?} is not on a GPU") };
            let slice = storage.as_cuda_slice::<T>()?;
            let (address, _) = slice.device_ptr(slice.stream());
            // SAFETY: the clone keeps the elements alive, and candle frees them in stream order. No
            // one has the tensor before its stream waits for the operation.
            unsafe { Foreign::<T>::new(address, tensor.elem_count(), slice.stream().clone(), tensor.clone()) }
        };
        let pending = call.start(comm, name, Shaped::new(buffer, tensor.dims()));
        Ok(Box::new(move || pending.wait_on_stream().map(|_| tensor)))
    })
}
