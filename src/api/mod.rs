//! The public API: [`Communicator`] with a file for each collective, [`Pending`], and the ways to start.
//!
//! Every call on tensors goes through `submit`. The typed methods only borrow their buffers for it,
//! and fronts such as the Python package reach it through [`erased`].

mod allgather;
mod allreduce;
mod alltoall;
mod broadcast;
mod call;
mod communicator;
mod control;
pub mod erased;
mod features;
mod gather;
mod habit;
mod invitation;
mod names;
mod pending;
mod prepared_job;
mod reduce;
mod reducescatter;
mod samplers;
mod scatter;
mod start;
mod stats;
mod submit;
mod transfer;

pub use self::call::UNNAMED;
pub use self::communicator::Communicator;
pub use self::control::Joined;
pub(crate) use self::features::start_engine;
pub use self::invitation::Invitation;
pub use self::pending::Pending;
pub use self::start::{init, launch};
