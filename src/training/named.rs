//! Collectives on tensors that are known by name, for loops that keep their own weights.

use std::collections::BTreeMap;

use crate::error::error;
use crate::{Communicator, Divisor, Element, ReduceOp, ReduceOptions, Result};

/// Gives every rank the root's values. Ranks may list the tensors in any order.
pub fn broadcast_parameters<'a, T: Element>(
    comm: &Communicator,
    parameters: impl IntoIterator<Item = (&'a str, &'a mut [T])>,
    root: usize,
) -> Result<()> {
    let mut parameters: Vec<_> = parameters.into_iter().collect();
    parameters.sort_by_key(|(name, _)| *name);
    let sizes = parameters.iter().map(|(name, values)| ((*name).to_owned(), vec![values.len()]));
    check_same(comm, "broadcast_parameters", sizes.collect())?;
    let mut tensors: Vec<_> = parameters.into_iter().map(|(_, values)| values).collect();
    comm.grouped_broadcast("ringfuse.parameters", &mut tensors, root)
}

/// Replaces each gradient with its mean over the ranks that have not joined.
///
/// A gradient that only some ranks have counts as zeros on the others, which get it too. One that no
/// rank has stays absent.
pub fn average_gradients<T: Element>(
    comm: &Communicator,
    gradients: &mut BTreeMap<String, Vec<T>>,
) -> Result<()> {
    let sizes = gradients.iter().map(|(name, values)| (name.clone(), vec![values.len()])).collect();
    let mut all = Outline::new();
    for (name, shape) in differing(comm, &sizes)?.into_iter().flatten() {
        if let Some(other) = all.insert(name.clone(), shape.clone()).filter(|other| *other != shape)
        {
            let lengths = format!("{} elements on some ranks and {} on others", other[0], shape[0]);
            return Err(error!(Mismatch, "average_gradients: {name:?} has {lengths}"));
        }
    }
    for (name, shape) in all {
        gradients.entry(name).or_insert_with(|| vec![T::zeroed(); shape[0]]);
    }
    let mean = ReduceOptions::new(ReduceOp::Average).divisor(Divisor::Active);
    comm.grouped_allreduce(
        "ringfuse.gradients",
        &mut gradients.values_mut().collect::<Vec<_>>(),
        mean,
    )
}

/// Each tensor's name and shape.
pub(super) type Outline = BTreeMap<String, Vec<usize>>;

/// Fails on all ranks, with a tensor in which they differ, unless all have this outline.
pub(super) fn check_same(comm: &Communicator, what: &str, outline: Outline) -> Result<()> {
    let all = differing(comm, &outline)?;
    let show = |outline: &Outline, name| {
        outline.get(name).map_or("is missing".to_owned(), |shape| format!("is {shape:?}"))
    };
    for other in all.iter().skip(1) {
        if let Some(name) =
            all[0].keys().chain(other.keys()).find(|name| all[0].get(*name) != other.get(*name))
        {
            let [ours, theirs] = [&all[0], other].map(|outline| show(outline, name));
            return Err(error!(
                Mismatch,
                "{what}: {name:?} {ours} on some ranks and {theirs} on others"
            ));
        }
    }
    Ok(())
}

/// The outlines of all ranks that have not joined, or none if they are all the same.
fn differing(comm: &Communicator, outline: &Outline) -> Result<Vec<Outline>> {
    let text = serde_json::to_vec(outline).expect("names and numbers are JSON");
    let mut bounds = [digest(&text), !digest(&text)];
    comm.allreduce("ringfuse.outline", &mut bounds, ReduceOp::Max)?;
    if bounds[0] == !bounds[1] {
        return Ok(Vec::new());
    }
    let texts = comm.allgather("ringfuse.outline", &text)?;
    let outlines = serde_json::Deserializer::from_slice(texts.as_slice()).into_iter();
    Ok(outlines.map(|outline| outline.expect("every rank runs this version")).collect())
}

pub(super) fn digest(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*blake3::hash(bytes).as_bytes().first_chunk().expect("a hash has 32 bytes"))
}
