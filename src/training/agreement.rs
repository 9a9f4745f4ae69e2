//! Checks that all ranks have the same tensors, and says how they differ if they do not.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::error;
use crate::{Communicator, ReduceOp, Result};

/// The shape of each tensor, by its name.
pub(super) type Shapes = BTreeMap<String, Vec<usize>>;

/// Fails on all ranks unless all have the same tensors with the same shapes. The error starts with
/// `what`, and names a tensor that differs.
pub fn check_same_shapes(comm: &Communicator, what: &str, shapes: Shapes) -> Result<()> {
    let all = shapes_if_different(comm, &shapes)?;
    for other in all.iter().skip(1) {
        let mut names = all[0].keys().chain(other.keys());
        if let Some(name) = names.find(|name| all[0].get(*name) != other.get(*name)) {
            let show = |it: &Shapes| it.get(name).map_or("missing".into(), |it| format!("{it:?}"));
            let both =
                format!("is {} on some ranks and is {} on others", show(&all[0]), show(other));
            return Err(error!(Mismatch, "{what}: {name:?} {both}"));
        }
    }
    Ok(())
}

/// Returns the shapes of all ranks that have not joined. If those are all the same, which is usual,
/// only a digest travels and the result is empty.
pub(super) fn shapes_if_different(comm: &Communicator, shapes: &Shapes) -> Result<Vec<Shapes>> {
    if first_difference(comm, &[digest(&to_json(shapes))])?.is_none() {
        return Ok(Vec::new());
    }
    Ok(allgather_json(comm, "ringfuse.shapes", shapes)?.into_iter().flatten().collect())
}

/// Returns the index of the first of this rank's digests that is not the same on all ranks.
pub(super) fn first_difference(comm: &Communicator, own: &[u64]) -> Result<Option<usize>> {
    // The maximum of the complements is the complement of the minimum, so one allreduce gives both.
    let mut bounds: Vec<u64> = own.iter().flat_map(|&digest| [digest, !digest]).collect();
    comm.allreduce("ringfuse.digests", &mut bounds, ReduceOp::Max)?;
    Ok(bounds.chunks(2).position(|bounds| bounds[0] != !bounds[1]))
}

/// Returns the value of each rank, in rank order. A rank that has joined has `None`.
pub(super) fn allgather_json<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    name: &str,
    value: &T,
) -> Result<Vec<Option<T>>> {
    let texts = comm.allgather(name, &to_json(value))?;
    let mut values = serde_json::Deserializer::from_slice(texts.as_slice()).into_iter();
    let mut next = || values.next().and_then(Result::ok).expect("every rank runs this version");
    Ok(texts.counts().iter().map(|&bytes| (bytes > 0).then(&mut next)).collect())
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("names and numbers can be written as JSON")
}

/// A 64-bit hash that is the same in every process.
pub(super) fn digest(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}
