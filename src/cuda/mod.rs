//! Collectives on NVIDIA GPUs, through NCCL. Needs the `cuda` feature.
//!
//! **This module has never run on several real GPUs.** `docs/gpu.md` says what has run on one.
//!
//! Every collective takes a [`CudaSlice`](cudarc::driver::CudaSlice), a view of one, or a [`Foreign`]
//! pointer. A result that ringfuse allocates is a `CudaSlice`. An operation starts after everything
//! that was queued on its buffers' streams when it was submitted. You can wait for the result on the
//! host, or let the streams wait with [`wait_on_stream`](crate::Pending::wait_on_stream).
//!
//! A rank from [`crate::init`] may submit tensors on any GPU that its process sees. With this module's
//! [`init`], a process has one rank for each GPU instead:
//!
//! ```no_run
//! use ringfuse::ReduceOp;
//! use ringfuse::cuda::cudarc::driver::CudaContext;
//!
//! let comms = ringfuse::cuda::init(0..ringfuse::cuda::device_count()?)?;
//! let mut pending = Vec::new();
//! for (device, comm) in comms.iter().enumerate() {
//!     let gradient = CudaContext::new(device)?.default_stream().clone_htod(&[1.0_f32; 1000])?;
//!     pending.push(comm.allreduce_async("gradient", gradient, ReduceOp::Average));
//! }
//! for pending in pending {
//!     let gradient = pending.wait_on_stream()?;
//!     // ... kernels on `gradient.stream()` see the average ...
//! }
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```
//!
//! While operations are in flight, a CUDA call that waits for a whole device can deadlock. Make such
//! calls inside [`between_launches`](crate::Communicator::between_launches). `docs/gpu.md` says why.

// An operation passes through these modules in this order:
//
// 1. `buffers` finds the addresses and streams of the caller's buffers.
// 2. `backend` accepts them on the caller's thread, and `stream_sync` records an event on each stream.
// 3. `executor` receives the coordinator's batch in the engine's event loop.
// 4. `nccl_thread` has `launch` queue the kernels and NCCL calls that `plan` works out for the batch.
//
// For a call that repeats, `ahead` does step 4 on the caller's thread, before step 3.
// `device` wraps CUDA, NCCL and the kernels for all of them.

mod ahead;
mod allocator;
mod api;
mod backend;
mod buffers;
mod device;
mod executor;
mod history;
mod launch;
mod local_end;
mod nccl_thread;
mod plan;
mod stream_sync;
mod ticket;

/// The version of cudarc whose types this module takes.
pub use cudarc;

#[doc(hidden)]
pub use self::allocator::{Allocator, AllocatorStream};
pub use self::api::{device_count, init};
pub(crate) use self::backend::Backend;
pub use self::buffers::Foreign;
#[doc(hidden)]
pub use self::buffers::wrap_result;
#[doc(hidden)]
pub use self::device::kernel_args;
#[cfg(feature = "cli")]
pub(crate) use self::device::{STUB_DRIVER, card_ids, known_fault, open_nccl};
#[doc(hidden)]
pub use self::local_end::{LocalEnd, order_streams, wait_for_stream};
