//! Makes a training loop distributed. `docs/training.md` describes it.
//!
//! This example learns the mean of 101 numbers on 4 ranks, whose shards differ in length.
//!
//! ```
//! use ringfuse::Shaped;
//! use ringfuse::training::{Gradients, Optimizer, Replica, Sampler, Strategy, finish_epoch};
//!
//! let data: Vec<f32> = (0..101).map(|sample| sample as f32 / 50.0).collect();
//! ringfuse::launch(4, |comm| {
//!     let parameters = [("mean", Shaped::new(vec![0.0], [1]))];
//!     let mut model = Replica::new(&comm, "model", parameters, Optimizer::sgd(0.02), Strategy::new())?;
//!     for epoch in 0..20 {
//!         for sample in Sampler::new(data.len()).shard(&comm, epoch) {
//!             let gradient = vec![model["mean"][0] - data[sample]];
//!             model.step(&comm, Gradients::new().dense("mean", gradient))?;
//!         }
//!         finish_epoch(&comm, &mut [&mut model])?;
//!     }
//!     assert!((model["mean"][0] - 1.0).abs() < 0.1);
//!     Ok::<_, ringfuse::Error>(())
//! })?;
//! # Ok::<_, ringfuse::Error>(())
//! ```
//!
//! This module communicates only through the public methods of
//! [`Communicator`](crate::Communicator). The names of its collectives start with `ringfuse.`, so
//! they do not collide with yours.

mod agreement;
#[cfg(feature = "candle")]
pub mod candle;
mod checkpoint;
mod data_parallel;
mod embedding;
mod epoch;
mod float;
#[doc(hidden)]
pub mod front;
mod local_sgd;
mod named_tensors;
mod optimizer;
mod parameters;
mod replica;
mod sampler;
mod source;
mod sparse;
mod status_round;
#[doc(hidden)]
pub mod step;
mod strategy;

pub use self::checkpoint::{Checkpoint, Commits, Origin, Restored, StoredCheckpoint};
pub use self::embedding::{Embedding, EmbeddingOptions};
pub use self::epoch::{Participant, finish_epoch};
pub use self::named_tensors::{average_gradients, broadcast_parameters};
pub use self::optimizer::Optimizer;
pub use self::replica::{Gradients, Replica};
pub use self::sampler::Sampler;
pub use self::sparse::{SparseRows, sparse_allreduce};
pub use self::strategy::Strategy;
