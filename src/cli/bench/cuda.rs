//! Benchmarks with tensors on a GPU. For comparison, each case is also timed with *bare* NCCL calls,
//! which do not go through ringfuse.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;

use nccl_sys::*;
use proto::DType;

use super::case::{Case, Collective};
use super::measure::{self, Measurement, Value};
use super::memory::{BareStep, Memory};
use crate::cli::error::Result;
use crate::cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtrMut, DeviceRepr, ValidAsZeroBits,
};
use crate::{Communicator, ReduceOp};

/// The ranks of a host take its GPUs in order, and share them if there are more ranks than GPUs.
pub fn measure<T: Value + DeviceRepr + ValidAsZeroBits>(case: Case<'_>) -> Result<Measurement> {
    let device = case.comm.local_rank().checked_rem(crate::cuda::device_count()?);
    let stream = CudaContext::new(device.ok_or("this process sees no GPU")?)?.new_stream()?;
    measure::in_memory::<T, _>(case, &Gpu(stream))
}

struct Gpu(Arc<CudaStream>);

impl<T: Value + DeviceRepr + ValidAsZeroBits> Memory<T> for Gpu {
    type Buffer = CudaSlice<T>;

    fn allocate(&self, len: usize) -> Result<CudaSlice<T>> {
        Ok(self.0.alloc_zeros(len)?)
    }

    fn fill(&self, buffer: &mut CudaSlice<T>, pattern: &[T]) -> Result<()> {
        let values = pattern.repeat(buffer.len().div_ceil(pattern.len()));
        self.0.memcpy_htod(&values[..buffer.len()], buffer)?;
        Ok(self.0.synchronize()?)
    }

    fn read<'a>(&self, buffer: &'a CudaSlice<T>) -> Result<Cow<'a, [T]>> {
        Ok(self.0.clone_dtoh(buffer)?.into())
    }

    fn read_result(&self, result: CudaSlice<T>) -> Result<Vec<T>> {
        Ok(self.0.clone_dtoh(&result)?)
    }

    /// The step is one NCCL group with a call for each tensor, and then a wait for the stream.
    fn bare_step(
        &self,
        case: Case<'_>,
        tensors: &[CudaSlice<T>],
    ) -> Result<BareStep<'_, CudaSlice<T>>> {
        let Case { comm, collective, .. } = case;
        let Some(dtype) = data_type(T::DTYPE) else { return Ok(None) };
        let result = |tensor: &CudaSlice<T>| match collective {
            Collective::Allreduce | Collective::Broadcast => self.0.alloc_zeros::<T>(1),
            _ => self.0.alloc_zeros(tensor.len() * comm.size()),
        };
        let mut results = tensors.iter().map(result).collect::<Result<Vec<_>, _>>()?;
        // Two NCCL communicators must not be active on one device at once. When this allreduce has
        // ended, ringfuse's communicator is idle on all ranks.
        comm.allreduce("before bare NCCL", &mut [0], ReduceOp::Sum)?;
        let nccl = Nccl::new(comm, self.0.clone())?;
        Ok(Some(Box::new(move |tensors| {
            // SAFETY: it takes no arguments, and the group is ended below whatever happens.
            check(&nccl.library, unsafe { (nccl.library.ncclGroupStart)() })?;
            let mut pairs = tensors.iter_mut().zip(&mut results);
            let called = pairs.try_for_each(|(from, to)| nccl.call(collective, dtype, from, to));
            // SAFETY: it takes no arguments, and ends the group that was started above.
            called.and(check(&nccl.library, unsafe { (nccl.library.ncclGroupEnd)() }))?;
            Ok(self.0.synchronize()?)
        })))
    }
}

/// NCCL has no 16-bit integers.
fn data_type(dtype: DType) -> Option<ncclDataType_t> {
    Some(match dtype {
        DType::F16 => ncclFloat16,
        DType::Bf16 => ncclBfloat16,
        DType::F32 => ncclFloat32,
        DType::F64 => ncclFloat64,
        DType::I8 => ncclInt8,
        DType::I32 => ncclInt32,
        DType::I64 => ncclInt64,
        DType::U8 => ncclUint8,
        DType::U32 => ncclUint32,
        DType::U64 => ncclUint64,
        DType::I16 | DType::U16 => return None,
    })
}

/// A blocking NCCL communicator that belongs to the benchmark.
struct Nccl {
    library: Library,
    comm: ncclComm_t,
    size: usize,
    stream: Arc<CudaStream>,
}

impl Nccl {
    fn new(ranks: &Communicator, stream: Arc<CudaStream>) -> Result<Self> {
        let path = std::env::var_os("RINGFUSE_NCCL_LIBRARY").filter(|path| !path.is_empty());
        // SAFETY: ringfuse has just used this library as NCCL.
        let library = unsafe { Library::open(path.unwrap_or("libnccl.so.2".into())) }?;
        let rank = ranks.rank();
        let size = ranks.size();
        let mut comm = std::ptr::null_mut();
        let mut id = ncclUniqueId { internal: [0; _] };
        let mut config = ncclConfig_t::default();
        stream.context().bind_to_thread()?;
        if rank == 0 {
            // SAFETY: the call writes one id.
            check(&library, unsafe { (library.ncclGetUniqueId)(&mut id) })?;
        }
        ranks.broadcast("id", &mut id.internal, 0)?;
        let init = library.ncclCommInitRankConfig;
        let count = size as c_int;
        // SAFETY: the call writes one handle, and copies its other arguments.
        check(&library, unsafe { init(&mut comm, count, id, rank as c_int, &mut config) })?;
        Ok(Self { library, comm, size, stream })
    }

    /// `result` must have room for one `tensor` from each rank, unless the collective works in place.
    fn call<T>(
        &self,
        collective: Collective,
        dtype: ncclDataType_t,
        tensor: &mut CudaSlice<T>,
        result: &mut CudaSlice<T>,
    ) -> Result<()> {
        use Collective::*;
        let Self { library: nccl, comm, size, .. } = *self;
        let len = tensor.len();
        let stream = self.stream.cu_stream().cast();
        let [from, to] =
            [tensor, result].map(|slice| slice.device_ptr_mut(&self.stream).0 as *mut c_void);
        // SAFETY: the counts are within both buffers, which outlive the wait for the stream.
        let status = unsafe {
            match collective {
                Allreduce => (nccl.ncclAllReduce)(from, from, len, dtype, ncclSum, comm, stream),
                Broadcast => (nccl.ncclBroadcast)(from, from, len, dtype, 0, comm, stream),
                Allgather => (nccl.ncclAllGather)(from, to, len, dtype, comm, stream),
                Reducescatter => {
                    (nccl.ncclReduceScatter)(from, to, len / size, dtype, ncclSum, comm, stream)
                }
                Alltoall => {
                    for peer in 0..size {
                        let share = len / size;
                        let rank = peer as c_int;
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

fn check(library: &Library, status: ncclResult_t) -> Result<()> {
    if status == ncclSuccess {
        return Ok(());
    }
    // SAFETY: it returns a C string that NCCL keeps.
    let why = unsafe { CStr::from_ptr((library.ncclGetErrorString)(status)) };
    Err(format!("a bare NCCL call has failed: {}", why.to_string_lossy()).into())
}
