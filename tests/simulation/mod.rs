//! The protocol on a fake network and clock. It is compiled into the library's unit tests, since
//! the protocol is not public. Every run is a function of its seed.

mod cluster;
mod formats;
mod scripted;
mod seeded;

use std::sync::Arc;

use super::{Descriptor, Key, Kind, Name, SetId, Signature};
use crate::element::DType;
use crate::op::ReduceOp;

fn tensor(set: SetId, name: &str, kind: Kind, shape: &[usize]) -> Arc<Descriptor> {
    let signature = Signature::Tensors {
        kind,
        dtype: DType::U8,
        shapes: [shape.into()].into(),
        on_device: false,
    };
    Arc::new(Descriptor { key: Key { set, name: Name::Tensor(name.into()) }, signature })
}

fn sum(name: &str, bytes: usize) -> Arc<Descriptor> {
    tensor(SetId::WORLD, name, Kind::Allreduce(ReduceOp::Sum.into()), &[bytes])
}
