//! Small wrappers around the CUDA driver, NCCL and ringfuse's own kernels. Nothing in this folder
//! knows about batches, or decides when something is launched.

#[doc(hidden)]
pub mod kernel_args;
mod known_faults;
mod libraries;
pub(crate) mod nccl_wrapper;
mod rank_device;
mod stream;

pub(crate) use self::libraries::{count, load_nccl};
pub(crate) use self::rank_device::RankDevice;
pub(crate) use self::stream::{
    Allocation, ContextGuard, Event, IgnoreCaptures, ResultMemory, Stream, cuda_error,
};
#[cfg(feature = "cli")]
pub(crate) use self::{
    known_faults::known_fault,
    libraries::{STUB_DRIVER, card_ids, open_nccl},
};
