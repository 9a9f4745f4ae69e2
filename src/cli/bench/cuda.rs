//! Tensors on a GPU, and bare NCCL calls on them for comparison.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;

use crate::cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtrMut, DeviceRepr, ValidAsZeroBits,
};
use crate::{Communicator, ReduceOp};
use nccl_sys::*;

use super::case::Collective;
use super::measure::{Measurement, Task};
use super::memory::{Bare, Memory};
use super::value::{Type, Value};
use crate::cli::Failure;

pub trait DeviceValue: DeviceRepr + ValidAsZeroBits {}

impl<T: DeviceRepr + ValidAsZeroBits> DeviceValue for T {}

pub fn run<T: Value>(task: Task<'_>) -> Result<Measurement, Failure> {
    let device = task.comm.local_rank().checked_rem(crate::cuda::device_count()?);
    let stream = CudaContext::new(device.ok_or("this process sees no GPU")?)?.new_stream()?;
    task.run::<T, _>(&Gpu(stream))
}

struct Gpu(Arc<CudaStream>);

impl<T: Value> Memory<T> for Gpu {
    type Buffer = CudaSlice<T>;

    fn allocate(&self, _: &Communicator, len: usize) -> Result<CudaSlice<T>, Failure> {
        Ok(self.0.alloc_zeros(len)?)
    }

    fn fill(&self, buffer: &mut CudaSlice<T>, pattern: &[T]) -> Result<(), Failure> {
        let values = pattern.repeat(buffer.len().div_ceil(pattern.len()));
        self.0.memcpy_htod(&values[..buffer.len()], buffer)?;
        Ok(self.0.synchronize()?)
    }

    fn read<'a>(&self, buffer: &'a CudaSlice<T>) -> Result<Cow<'a, [T]>, Failure> {
        Ok(self.0.clone_dtoh(buffer)?.into())
    }

    fn read_result(&self, result: CudaSlice<T>) -> Result<Vec<T>, Failure> {
        Ok(self.0.clone_dtoh(&result)?)
    }

    /// One group with a call for each tensor, and a wait for the stream.
    fn bare(
        &self,
        comm: &Communicator,
        collective: Collective,
        tensors: &[CudaSlice<T>],
    ) -> Result<Option<Bare<'_, CudaSlice<T>>>, Failure> {
        let Some(dtype) = data_type(T::TYPE) else { return Ok(None) };
        let result = |tensor: &CudaSlice<T>| match collective {
            Collective::Allreduce | Collective::Broadcast => self.0.alloc_zeros::<T>(1),
            _ => self.0.alloc_zeros(tensor.len() * comm.size()),
        };
        let mut results = tensors.iter().map(result).collect::<Result<Vec<_>, _>>()?;
        // Two users of NCCL on one device must take turns.
        comm.allreduce("turn", &mut [0], ReduceOp::Sum)?;
        let nccl = Nccl::new(comm, self.0.clone())?;
        Ok(Some(Box::new(move |tensors| {
            nccl.group(|| {
                let mut pairs = tensors.iter_mut().zip(&mut results);
                pairs.try_for_each(|(tensor, result)| nccl.call(collective, dtype, tensor, result))
            })?;
            Ok(self.0.synchronize()?)
        })))
    }
}

fn data_type(element: Type) -> Option<ncclDataType_t> {
    Some(match element {
        Type::F16 => ncclFloat16,
        Type::Bf16 => ncclBfloat16,
        Type::F32 => ncclFloat32,
        Type::F64 => ncclFloat64,
        Type::I8 => ncclInt8,
        Type::I32 => ncclInt32,
        Type::I64 => ncclInt64,
        Type::U8 => ncclUint8,
        Type::U32 => ncclUint32,
        Type::U64 => ncclUint64,
        Type::I16 | Type::U16 => return None,
    })
}

/// A blocking communicator of the benchmark's own.
struct Nccl {
    library: Library,
    comm: ncclComm_t,
    size: usize,
    stream: Arc<CudaStream>,
}

impl Nccl {
    fn new(ranks: &Communicator, stream: Arc<CudaStream>) -> Result<Self, Failure> {
        let path = std::env::var_os("RINGFUSE_NCCL_LIBRARY").filter(|path| !path.is_empty());
        // SAFETY: ringfuse has just used this library as NCCL.
        let library = unsafe { Library::open(path.unwrap_or("libnccl.so.2".into())) }?;
        let (rank, size, mut comm) = (ranks.rank(), ranks.size(), std::ptr::null_mut());
        let (mut id, mut config) = (ncclUniqueId { internal: [0; _] }, ncclConfig_t::default());
        stream.context().bind_to_thread()?;
        if rank == 0 {
            // SAFETY: the call writes one id.
            check(&library, unsafe { (library.ncclGetUniqueId)(&mut id) })?;
        }
        ranks.broadcast("id", &mut id.internal, 0)?;
        // SAFETY: the call writes one handle, and copies the rest.
        check(&library, unsafe {
            (library.ncclCommInitRankConfig)(
                &mut comm,
                size as c_int,
                id,
                rank as c_int,
                &mut config,
            )
        })?;
        Ok(Self { library, comm, size, stream })
    }

    fn group(&self, calls: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
        // SAFETY: it takes no arguments, and is paired below.
        check(&self.library, unsafe { (self.library.ncclGroupStart)() })?;
        let called = calls();
        // SAFETY: as above.
        called.and(check(&self.library, unsafe { (self.library.ncclGroupEnd)() }))
    }

    /// `result` has room for `tensor` from each rank, unless the collective works in place.
    fn call<T>(
        &self,
        collective: Collective,
        dtype: ncclDataType_t,
        tensor: &mut CudaSlice<T>,
        result: &mut CudaSlice<T>,
    ) -> Result<(), Failure> {
        let Self { library: nccl, comm, size, .. } = *self;
        let (len, stream) = (tensor.len(), self.stream.cu_stream().cast());
        let [from, to] =
            [tensor, result].map(|slice| slice.device_ptr_mut(&self.stream).0 as *mut c_void);
        // SAFETY: the counts are within both buffers, which outlive the wait for the stream.
        let status = unsafe {
            match collective {
                Collective::Allreduce => {
                    (nccl.ncclAllReduce)(from, from, len, dtype, ncclSum, comm, stream)
                }
                Collective::Broadcast => {
                    (nccl.ncclBroadcast)(from, from, len, dtype, 0, comm, stream)
                }
                Collective::Allgather => (nccl.ncclAllGather)(from, to, len, dtype, comm, stream),
                Collective::Reducescatter => {
                    (nccl.ncclReduceScatter)(from, to, len / size, dtype, ncclSum, comm, stream)
                }
                Collective::Alltoall => {
                    for peer in 0..size {
                        let (share, rank) = (len / size, peer as c_int);
                        let [from, to] = [from, to]
                            .map(|at| at.wrapping_byte_add(peer * share * size_of::<T>()));
                        check(&nccl, (nccl.ncclSend)(from, share, dtype, rank, comm, stream))?;
                        check(&nccl, (nccl.ncclRecv)(to, share, dtype, rank, comm, stream))?;
                    }
                    ncclSuccess
                }
            }
        };
        check(&nccl, status)
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe {
            (self.library.ncclCommFinalize)(self.comm);
            (self.library.ncclCommDestroy)(self.comm);
        }
    }
}

fn check(library: &Library, status: ncclResult_t) -> Result<(), Failure> {
    if status == ncclSuccess {
        return Ok(());
    }
    // SAFETY: it returns a C string that NCCL keeps.
    let why = unsafe { CStr::from_ptr((library.ncclGetErrorString)(status)) };
    Err(format!("a bare NCCL call has failed: {}", why.to_string_lossy()).into())
}
