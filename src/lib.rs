//! Collective communication for data-parallel training.
//!
//! A job consists of *ranks*, which are processes, threads or GPUs. Each rank submits tensors by name,
//! in any order. A coordinator finds the tensors that are ready on all ranks, checks that the ranks
//! agree about them, and moves many of them together: through shared memory within a host, over TCP or
//! MPI between hosts, and through NCCL on GPUs. A rank that runs out of data calls
//! [`join`](Communicator::join), and the other ranks carry on without it.
//!
//! ```
//! use ringfuse::ReduceOp;
//!
//! // Four threads here; under mpirun, srun, torchrun or `ringfuse run`, one rank for each process.
//! ringfuse::launch(4, |comm| {
//!     let mut weights = vec![comm.rank() as f32; 1000];
//!     comm.broadcast("weights", &mut weights[..], 0)?;
//!
//!     for _batch in 0..10 + comm.rank() {
//!         let gradient = vec![0.25; weights.len()];
//!         let pending = comm.allreduce_async("gradient", gradient, ReduceOp::Average);
//!         // ... the rest of the backward pass runs meanwhile ...
//!         for (weight, gradient) in weights.iter_mut().zip(pending.wait()?) {
//!             *weight -= 0.1 * gradient;
//!         }
//!     }
//!
//!     let last = comm.join()?.last_rank();
//!     comm.broadcast("weights", &mut weights[..], last)
//! })?;
//! # Ok::<_, ringfuse::Error>(())
//! ```
//!
//! Start with [`init`] or [`launch`], or with [`Config`] to change settings. [`Communicator`] has the
//! operations, and [`Buffer`] lists what they take. [`training`] builds optimizers, embeddings and
//! checkpoints on the operations. An [`elastic`] job survives the loss of a rank.
//!
//! # Features
//!
//! - `candle`: a distributed optimizer for candle, in `training::candle`.
//! - `cli` (default): the `ringfuse` command. A program that only links the library should set
//!   `default-features = false`, which saves compiling the command and its dependencies.
//! - `cuda`: the `cuda` module, for tensors on NVIDIA GPUs. It builds with no CUDA installed.
//! - `mpi`: under mpirun or srun, MPI starts the job on any number of hosts with no settings.

// The lower layers offer interfaces that only the optional features use. A build with all of these
// features still reports code that nothing uses.
#![cfg_attr(
    not(all(feature = "cli", feature = "cuda", feature = "mpi")),
    allow(dead_code, unused_imports)
)]

// Each group of modules imports only from itself and from the groups above it.
mod buffer;
mod config;
mod error;
mod sys;
mod telemetry;

mod transport;

mod bootstrap;

mod collective;

mod engine;

mod api;

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "mpi")]
mod mpi;

pub mod elastic;

pub mod training;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use half::{bf16, f16};
pub use proto::{Compression, Divisor, ReduceOp, ReduceOptions};

#[doc(hidden)]
pub use self::api::erased;
pub use self::api::{Communicator, Invitation, Joined, Pending, UNNAMED, init, launch};
pub use self::buffer::{Buffer, BufferMut, Element, Foreign, Gathered, Shaped, Shared};
pub use self::config::{Config, Transport};
pub use self::error::{Error, ErrorKind, Result};
pub use self::telemetry::Stats;

/// The pages of the manual that have Rust examples, which become doctests here.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/first-job.md")]
    struct FirstJob;
    #[doc = include_str!("../docs/rust.md")]
    struct Rust;
    #[doc = include_str!("../docs/training.md")]
    struct Training;
    #[doc = include_str!("../docs/checkpoints.md")]
    struct Checkpoints;
    #[doc = include_str!("../docs/elastic.md")]
    struct Elastic;
    #[cfg(feature = "candle")]
    #[doc = include_str!("../docs/candle.md")]
    struct Candle;
    #[cfg(feature = "cuda")]
    #[doc = include_str!("../docs/gpu.md")]
    struct Gpu;
}
