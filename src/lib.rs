//! Collective communication for data-parallel training.
//!
//! Ranks submit tensors by name, in any order. A background coordinator finds those that are ready
//! on all ranks, checks that the ranks agree about them, and fuses them into batches, which travel
//! through shared memory within a host and over TCP between hosts. A rank that runs out of batches
//! [joins](Communicator::join), and the others carry on without it.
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
//! Start with [`init`] or [`launch`], or with [`Config`] to change settings. [`Communicator`] has
//! the operations, and [`training`] builds optimizers, embeddings and checkpoints on them. An
//! [`elastic`] job outlives the loss of a rank.
//!
//! # Features
//!
//! - `candle`: a distributed optimizer for candle, in `training::candle`.
//! - `cli` (default): the `ringfuse` command. A library needs none of it.
//! - `cuda`: the `cuda` module, for tensors on NVIDIA GPUs. It builds with no CUDA installed.
//! - `mpi`: under mpirun or srun, MPI starts the job on any number of hosts with no settings.

// Each module imports only from those above it.
mod error;

mod element;
mod linux;
mod op;
mod warning;

#[cfg_attr(not(feature = "cuda"), path = "device/absent.rs")]
mod device;

mod buffer;
mod config;
mod reduce;
mod report;

mod protocol;

mod stats;
mod timeline;

mod transport;

mod bootstrap;
mod collective;

mod backend;

mod engine;
mod names;

mod pending;

mod communicator;

pub mod elastic;
mod invitation;
mod start;

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod training;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use half::{bf16, f16};

pub use self::buffer::{Buffer, BufferMut, Foreign, Gathered, Shaped, Shared};
pub use self::communicator::{Communicator, Joined};
pub use self::config::{Config, Transport};
pub use self::element::Element;
pub use self::error::{Error, ErrorKind, Result};
pub use self::invitation::Invitation;
pub use self::op::{Compression, Divisor, ReduceOp, ReduceOptions};
pub use self::pending::Pending;
pub use self::start::{init, launch};
pub use self::stats::Stats;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
