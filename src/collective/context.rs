//! What every algorithm works with: the links, the topology and working memory.

use smallvec::SmallVec;

use proto::Rank;

use super::Topology;
use crate::error::{Result, error};
use crate::transport::{Mesh, Step, drive};

/// What one participant needs to run a batch.
pub(crate) struct Context<'a> {
    pub mesh: &'a mut Mesh,
    pub topology: &'a Topology,
    /// Working memory. It is kept from batch to batch, so that a batch seldom allocates.
    pub scratch: &'a mut Vec<u8>,
    /// The staging buffers of the two-level allreduce, one for each phase. They are kept too.
    pub stages: &'a mut [Vec<u8>; 3],
}

impl Context<'_> {
    pub fn reborrow(&mut self) -> Context<'_> {
        let Self { mesh, topology, scratch, stages } = self;
        Context { mesh, topology, scratch, stages }
    }

    /// The number of participants.
    pub(super) fn len(&self) -> usize {
        self.topology.ranks.len()
    }

    /// How many times as much data as usual an algorithm must keep in flight between hosts, because their
    /// round trip is long. The usual 512 KiB fill a link of 10 Gbit/s for about 400 µs. All
    /// participants get the same number, and it never changes an order of summation.
    pub(super) fn pipeline_factor(&self) -> usize {
        (self.mesh.round_trip.as_micros() as usize / 400).clamp(1, 32)
    }

    /// Makes the missing links to `peers`, which are participants' indices. Each of those peers
    /// must ask for a link to this participant too.
    pub(super) async fn connect(&mut self, peers: impl Iterator<Item = usize>) -> Result<()> {
        self.mesh.connect(peers.map(|peer| self.topology.ranks[peer])).await
    }

    /// Returns when all participants have called it. They must all be on this host.
    pub(super) async fn barrier_within_host(&mut self) -> Result<()> {
        let Topology { ranks, me, .. } = self.topology;
        let peers = ranks.iter().copied().filter(|&rank| rank != ranks[*me]);
        let mut links: SmallVec<[_; 3]> =
            self.mesh.shm_links(peers).map(|link| (link, false, false)).collect();
        drive(|| {
            for (link, sent, received) in &mut links {
                if !*sent && link.has_room() {
                    link.send(0, false, |_| ());
                    *sent = true;
                }
                if !*received && link.peek().is_some() {
                    link.finish(false);
                    *received = true;
                }
            }
            Ok(Step::new(links.iter().all(|&(_, sent, received)| sent && received), false))
        })
        .await
    }
}

/// Returns `len` bytes of `scratch` that start on a cache line. `scratch` grows if it is too short.
pub(super) fn aligned(scratch: &mut Vec<u8>, len: usize) -> &mut [u8] {
    const CACHE_LINE: usize = 64;
    if scratch.len() < len + CACHE_LINE {
        scratch.resize(len + CACHE_LINE, 0);
    }
    let start = scratch.as_ptr().align_offset(CACHE_LINE);
    &mut scratch[start..start + len]
}

/// Checks a slot from `rank` before it is read. Its length differs only if the two ranks run different
/// batches.
#[inline]
pub(super) fn check_slot(slot: &[u8], expected: usize, rank: Rank) -> Result<()> {
    match slot.len() {
        len if len == expected => Ok(()),
        len => Err(error!(
            PeerLost,
            "rank {rank} sent a bad message: it has {len} bytes of values in place of {expected}"
        )),
    }
}
