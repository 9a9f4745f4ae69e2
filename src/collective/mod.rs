//! The algorithms that move and reduce a batch's data. They see bytes and links, and no names.
//!
//! Every participant runs the same algorithm on the same sizes, so nothing but data is sent.

mod allgather;
mod broadcast;
mod exchange;
mod local_reduce;
mod partition;
mod ring_reduce;

pub(crate) use allgather::allgather;
pub(crate) use broadcast::broadcast;
pub(crate) use exchange::{Block, alltoall};
pub(crate) use partition::{Data, Tensor, row_share};

use self::partition::{Partition, Shares};
use crate::error::Result;
use crate::protocol::Rank;
use crate::transport::Mesh;

/// Up to this many bytes sent by each rank, one hop matters more than traffic.
const ONE_HOP_BYTES: usize = 8 << 10;

/// The participants of one batch. Algorithms know them by their index in `ranks`.
pub(crate) struct Team<'a> {
    pub mesh: &'a mut Mesh,
    /// Those of one host are adjacent, so that a ring enters and leaves each host once.
    pub ranks: &'a [Rank],
    pub me: usize,
    pub on_one_host: bool,
    /// Working memory, which is kept from batch to batch.
    pub scratch: &'a mut Vec<u8>,
}

impl Team<'_> {
    fn len(&self) -> usize {
        self.ranks.len()
    }

    /// The participant `steps` places before this one on the ring.
    fn before(&self, steps: usize) -> usize {
        (self.me + self.len() - steps % self.len()) % self.len()
    }

    fn after(&self, steps: usize) -> usize {
        (self.me + steps) % self.len()
    }

    async fn connect(
        &mut self,
        peers: impl IntoIterator<Item = usize, IntoIter: Clone>,
    ) -> Result<()> {
        let ranks = self.ranks;
        self.mesh.connect(peers.into_iter().map(|peer| ranks[peer])).await
    }
}

/// Replaces each tensor with its reduction over the team.
pub(crate) async fn allreduce(team: Team<'_>, tensors: &mut [Tensor<'_>]) -> Result<()> {
    let bytes: usize = tensors.iter().map(Tensor::wire_bytes).sum();
    let one_hop = team.on_one_host && bytes * (team.len() - 1) <= ONE_HOP_BYTES;
    let shares = if one_hop { Shares::Whole } else { Shares::Even { owners: team.len() } };
    reduce(team, Partition { tensors, shares }).await
}

/// Gives each participant the reduction of its rows. `places` has each one's rank within the
/// process set, which has `size` ranks.
pub(crate) async fn reducescatter(
    team: Team<'_>,
    tensors: &mut [Tensor<'_>],
    places: &[usize],
    size: usize,
) -> Result<()> {
    reduce(team, Partition { tensors, shares: Shares::Rows { places, size } }).await
}

/// The layout alone chooses the algorithm. Each fixes an order of summation, and results must not
/// depend on the size of a batch.
async fn reduce(team: Team<'_>, partition: Partition<'_, '_>) -> Result<()> {
    if team.on_one_host {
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
