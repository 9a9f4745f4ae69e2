//! The protocol on a fake network and clock. Every run is a function of its seed.

mod back_pressure;
mod cluster;
mod formats;
mod node_checks;
mod nonsense;
mod plans;
mod recalls;
mod reports;
mod scripted;
mod seeded;
mod stalls;
mod timeouts;
mod transfers;
mod waits;
mod wire_checks;

use std::sync::Arc;

use ringfuse_proto::{DType, Descriptor, Key, Kind, Name, ReduceOp, SetId, Signature, TensorMeta};

fn tensor(set: SetId, name: &str, kind: Kind, shape: &[usize]) -> Arc<Descriptor> {
    let signature = Signature::Tensors {
        kind,
        tensors: [TensorMeta::new(DType::U8, shape)].into(),
        on_device: false,
    };
    Arc::new(Descriptor {
        key: Key { set, name: Name::Tensor(Arc::<str>::from(name).into()) },
        signature,
    })
}

fn sum(name: &str, bytes: usize) -> Arc<Descriptor> {
    tensor(SetId::WORLD, name, Kind::Allreduce(ReduceOp::Sum.into()), &[bytes])
}
