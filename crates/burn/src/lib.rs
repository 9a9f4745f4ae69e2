//! Data-parallel training of [burn] modules with [ringfuse]. `docs/burn.md` is the guide.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::optim::AdamWConfig;
//! use burn::tensor::{Device, Tensor};
//! use ringfuse::training::{Strategy, finish_epoch};
//! use ringfuse_burn::DistributedOptimizer;
//!
//! let weights = ringfuse::launch(2, |comm| {
//!     let device = Device::flex().autodiff();
//!     let (model, adamw) = (LinearConfig::new(4, 1).init(&device), AdamWConfig::new().init());
//!     let mut optimizer = DistributedOptimizer::new(&comm, "model", model, adamw, Strategy::new())?;
//!     // Each rank has a different number of batches.
//!     for _batch in 0..=comm.rank() {
//!         let loss = optimizer.module().forward(Tensor::<2>::ones([8, 4], &device)).square().mean();
//!         optimizer.backward_step(&comm, 1e-3, loss)?;
//!     }
//!     finish_epoch(&comm, &mut [&mut optimizer])?;
//!     Ok::<_, ringfuse::Error>(optimizer.module().weight.to_data())
//! })?;
//! assert_eq!(weights[0], weights[1]);
//! # Ok::<_, ringfuse::Error>(())
//! ```
//!
//! With the `train` feature, `training_strategy` distributes burn's own training loop.

mod broadcast;
mod checkpoint;
#[cfg(feature = "train")]
mod dataset;
#[cfg(feature = "train")]
mod learner;
mod model;
mod optimizer;
mod owned;
mod parameters;
#[cfg(feature = "train")]
mod records;
mod state;
mod tensors;

pub use self::broadcast::broadcast_module;
#[cfg(feature = "train")]
pub use self::dataset::DistributedDataset;
#[cfg(feature = "train")]
pub use self::learner::training_strategy;
pub use self::optimizer::DistributedOptimizer;

/// The examples of the manual's page become doctests here.
#[cfg(all(doctest, feature = "train"))]
#[doc = include_str!("../../../docs/burn.md")]
struct Manual;
