//! The algorithms that move and reduce a batch's data. They see bytes and links, and no names.
//!
//! Every participant runs the same algorithm on the same sizes, so nothing but data is sent.

mod adasum;
mod allgather;
mod broadcast;
mod exchange;
mod gather_reduce;
mod lineup;
mod local_reduce;
mod partition;
mod ring_reduce;
mod shared_reduce;
mod two_level;
mod window;

pub(crate) use adasum::{AdasumTensor, run as adasum};
pub(crate) use allgather::allgather;
pub(crate) use broadcast::broadcast;
pub(crate) use exchange::{Block, alltoall};
pub(crate) use lineup::Lineup;
pub(crate) use partition::{Data, Tensor, row_share};
pub(crate) use shared_reduce::{SharedTensor, run as allreduce_shared};

use self::partition::{Partition, Shares};
use crate::error::Result;
use crate::transport::Mesh;

/// Within a host, up to this many bytes sent by each rank, one hop matters more than traffic.
const ONE_HOP_BYTES: usize = 8 << 10;
/// The most that a participant gathers in order to save hops between hosts.
const GATHERED_BYTES: usize = 4 << 20;

/// One participant's means to run a batch. Algorithms know the others by their place in the lineup.
pub(crate) struct Team<'a> {
    pub mesh: &'a mut Mesh,
    pub lineup: &'a Lineup,
    /// Working memory, which is kept from batch to batch.
    pub scratch: &'a mut Vec<u8>,
    pub stages: &'a mut [Vec<u8>; 3],
}

impl Team<'_> {
    pub fn reborrow(&mut self) -> Team<'_> {
        Team { mesh: self.mesh, lineup: self.lineup, scratch: self.scratch, stages: self.stages }
    }

    fn len(&self) -> usize {
        self.lineup.ranks.len()
    }

    /// The participant `steps` places before this one on the ring.
    fn before(&self, steps: usize) -> usize {
        (self.lineup.me + self.len() - steps % self.len()) % self.len()
    }

    fn after(&self, steps: usize) -> usize {
        (self.lineup.me + steps) % self.len()
    }

    async fn connect(
        &mut self,
        peers: impl IntoIterator<Item = usize, IntoIter: Clone>,
    ) -> Result<()> {
        let ranks = &self.lineup.ranks;
        self.mesh.connect(peers.into_iter().map(|peer| ranks[peer])).await
    }
}

/// Replaces each tensor with its reduction over the team.
///
/// The layout alone fixes the order of summation. A batch's size chooses only between algorithms
/// that follow the same order.
pub(crate) async fn allreduce(team: Team<'_>, tensors: &mut [Tensor<'_>]) -> Result<()> {
    let even = Shares::Even { owners: team.len() };
    if team.lineup.is_on_one_host() {
        let bytes: usize = tensors.iter().map(Tensor::wire_bytes).sum();
        let shares = if bytes * (team.len() - 1) <= ONE_HOP_BYTES { Shares::Whole } else { even };
        local_reduce::run(team, Partition { tensors, shares }).await
    } else if team.lineup.has_two_levels() {
        Box::pin(two_level::run(team, tensors)).await
    } else {
        Box::pin(between_hosts(team, Partition { tensors, shares: even })).await
    }
}

/// An allreduce of participants that share no memory.
async fn between_hosts(team: Team<'_>, partition: Partition<'_, '_>) -> Result<()> {
    match partition.tensors.iter().map(Tensor::wire_bytes).sum() {
        0 => Ok(()),
        bytes if bytes <= allgather::FEW_HOPS_BYTES && bytes * team.len() <= GATHERED_BYTES => {
            gather_reduce::run(team, partition, bytes).await
        }
        _ => ring_reduce::run(team, partition).await,
    }
}

/// Gives each participant the reduction of its rows. `places` has each one's rank within the
/// process set, which has `size` ranks.
pub(crate) async fn reducescatter(
    team: Team<'_>,
    tensors: &mut [Tensor<'_>],
    places: &[usize],
    size: usize,
) -> Result<()> {
    let partition = Partition { tensors, shares: Shares::Rows { places, size } };
    if team.lineup.is_on_one_host() {
        local_reduce::run(team, partition).await
    } else {
        ring_reduce::run(team, partition).await
    }
}

/// The first `len` bytes of `scratch`, starting on a cache line.
fn aligned(scratch: &mut Vec<u8>, len: usize) -> &mut [u8] {
    const LINE: usize = 64;
    if scratch.len() < len + LINE {
        scratch.resize(len + LINE, 0);
    }
    let start = scratch.as_ptr().align_offset(LINE);
    &mut scratch[start..start + len]
}
