//! Runs a batch of host tensors on the callers' own memory. Nothing is copied in order to fuse them.

mod host_backend;
mod operands;
mod participants;
mod shared_buffers;

pub(crate) use self::host_backend::HostBackend;
pub(crate) use self::operands::{HostTensors, Operands, outputs_of};
