//! Allreduces whose tensors all lie in shared buffers: from addresses to pointers.
#![allow(unsafe_code)]

use crate::buffer::Region;
use crate::collective::{self, SharedTensor, Team};
use crate::error::{Result, error};
use crate::linux::HeapView;
use crate::protocol::Item;
use crate::reduce::Reduction;

/// Each item's extents are the addresses of its tensors, for one participant after the other.
pub(super) async fn allreduce(
    team: Team<'_>,
    heap: &mut HeapView,
    items: &mut [(&Item, Reduction, &mut [Region])],
) -> Result<()> {
    for (item, _, own) in &*items {
        for (&address, buffer) in item.extents.iter().zip(own.iter().cycle()) {
            heap.reach(address, buffer.len()).map_err(|why| {
                error!(System, "{}: cannot map a shared buffer: {why}", item.descriptor)
            })?;
        }
    }
    let mut tensors = Vec::new();
    for (item, reduction, own) in items {
        let count = own.len();
        for (index, own) in own.iter_mut().enumerate() {
            let addresses = item.extents.iter().skip(index).step_by(count).enumerate();
            let buffers =
                addresses.map(|(participant, &address)| match participant == team.lineup.me {
                    true => own.start(),
                    false => heap.at(address, own.len()),
                });
            // SAFETY: each rank has lent its buffer, of this agreed size, from its request until it
            // has heard that all are through. If its job fails first, it leaves the pages to us.
            // The view is borrowed, and so stays mapped, until the tensors are dropped.
            tensors.push(unsafe { SharedTensor::new(*reduction, buffers.collect(), own.len()) });
        }
    }
    collective::allreduce_shared(team, &tensors).await
}
