//! Batches of device tensors. One thread per member launches them, in the global order.

mod gpus;
mod handover;
mod launcher;
mod plan;
mod post;
mod staging;
mod wire;

pub(crate) use gpus::Gpus;
pub(crate) use handover::Handover;
pub(crate) use post::{Order, Post, Report, Task};
