//! The algorithms that move and reduce the data of a batch. They see bytes and links, but no names.
//! The `batch` folder turns a decision of the coordinator into calls of these algorithms.
//!
//! A *participant* is a rank that takes part in the batch. Negotiation has already told all
//! participants the same sizes, and they all choose the same algorithm from those sizes. So the
//! links carry only data, with no headers.

mod allgather;
mod allreduce;
mod alltoall;
mod batch;
mod broadcast;
mod context;
mod even_call;
mod topology;

pub(crate) use allgather::allgather;
pub(crate) use allreduce::adasum::{AdasumTensor, adasum};
pub(crate) use allreduce::all_values::AllValues;
pub use allreduce::partition::row_share;
pub(crate) use allreduce::partition::{Data, Tensor};
pub(crate) use allreduce::shared_buffers::{SharedTensor, allreduce_shared};
pub(crate) use allreduce::{allreduce, reduce, reducescatter};
pub(crate) use alltoall::{Parts, alltoall};
pub(crate) use batch::{HostBackend, HostTensors, Operands, outputs_of};
pub(crate) use broadcast::broadcast;
pub(crate) use context::Context;
pub(crate) use even_call::EvenCall;
pub(crate) use topology::Topology;
