//! Collectives on tensors that are matched by name, for loops that keep their own weights.

use std::collections::BTreeMap;

use super::agreement::{check_same_shapes, shapes_if_different};
use crate::error::error;
use crate::{Communicator, Divisor, Element, ReduceOp, ReduceOptions, Result};

/// Gives every rank the values that rank `root` has. The tensors are matched by name, so the ranks
/// may list them in any order.
pub fn broadcast_parameters<'a, T: Element>(
    comm: &Communicator,
    parameters: impl IntoIterator<Item = (&'a str, &'a mut [T])>,
    root: usize,
) -> Result<()> {
    let mut parameters: Vec<_> = parameters.into_iter().collect();
    parameters.sort_by_key(|(name, _)| *name);
    let sizes = parameters.iter().map(|(name, values)| ((*name).to_owned(), vec![values.len()]));
    check_same_shapes(comm, "broadcast_parameters", sizes.collect())?;
    let mut tensors: Vec<_> = parameters.into_iter().map(|(_, values)| values).collect();
    comm.grouped_broadcast("ringfuse.parameters", &mut tensors, root)
}

/// Replaces each gradient with its mean over the ranks that have not joined.
///
/// If only some ranks have a gradient, it counts as zeros on the other ranks, and the mean is added
/// to their maps too. A gradient that no rank has stays absent.
#[doc(alias("allreduce_gradients", "all_reduce_gradients"))]
pub fn average_gradients<T: Element>(
    comm: &Communicator,
    gradients: &mut BTreeMap<String, Vec<T>>,
) -> Result<()> {
    let sizes = gradients.iter().map(|(name, values)| (name.clone(), vec![values.len()])).collect();
    let mut lengths = BTreeMap::new();
    for (name, shape) in shapes_if_different(comm, &sizes)?.into_iter().flatten() {
        let (len, other) = (*lengths.entry(name.clone()).or_insert(shape[0]), shape[0]);
        if len != other {
            let lengths = format!("{len} elements on some ranks and {other} on others");
            return Err(error!(Mismatch, "average_gradients: {name:?} has {lengths}"));
        }
    }
    for (name, len) in lengths {
        gradients.entry(name).or_insert_with(|| vec![T::zeroed(); len]);
    }
    let mean = ReduceOptions::new(ReduceOp::Average).divisor(Divisor::Active);
    comm.grouped_allreduce("ringfuse.gradients", &mut Vec::from_iter(gradients.values_mut()), mean)
}
