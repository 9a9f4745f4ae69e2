//! Works out which kernels and NCCL calls a batch needs. Nothing in this folder touches a device.

mod collectives;
mod fusion_buffer;
mod wire_format;

pub(super) use self::collectives::{Addresses, Step, plan};
pub(super) use self::fusion_buffer::FusionBuffer;
