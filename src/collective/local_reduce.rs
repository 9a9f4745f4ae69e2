//! Reduction among the ranks of one host, always in rank order.
//!
//! Every rank sends each owner its values of that owner's segment, a chunk to a slot. The owner
//! folds the slots of all ranks in one pass. For a large allreduce the slots are lent: the owner
//! writes the result over them, and the senders copy it out. For a small one everyone owns
//! everything, which saves that hop.

use smallvec::SmallVec;

use super::partition::{Chunk, Cursor, Partition, Shares};
use super::{Lineup, Team, aligned};
use crate::error::Result;
use crate::reduce::Operand;
use crate::transport::{ShmLink, Step, drive};

/// The chunk size for a rank that is alone.
const LONE_CAPACITY: usize = 64 << 10;

/// The next chunk of a segment, and the place after it.
struct Chunks {
    next: Chunk,
    cursor: Cursor,
    taken: usize,
}

impl Chunks {
    fn new(partition: &Partition<'_, '_>, owner: usize, capacity: usize) -> Self {
        let mut cursor = Cursor::start(owner);
        Self { next: partition.take_chunk(&mut cursor, capacity), cursor, taken: 0 }
    }

    fn is_done(&self) -> bool {
        self.next.len == 0
    }

    fn take(&mut self, partition: &Partition<'_, '_>, capacity: usize) -> Chunk {
        self.taken += 1;
        std::mem::replace(&mut self.next, partition.take_chunk(&mut self.cursor, capacity))
    }
}

struct Peer<'a> {
    link: &'a mut ShmLink,
    unsent: Chunks,
    /// Where the results that come back in lent slots belong.
    unreturned: Cursor,
}

pub(super) async fn run(team: Team<'_>, mut partition: Partition<'_, '_>) -> Result<()> {
    let Team { mesh, lineup: &Lineup { ref ranks, me, .. }, scratch, .. } = team;
    let owners = (0..ranks.len()).filter(|&owner| owner != me);
    let mut capacity = LONE_CAPACITY;
    let mut peers = SmallVec::<[Peer<'_>; 3]>::new();
    for (owner, link) in owners.clone().zip(mesh.shm_links(owners.map(|owner| ranks[owner]))) {
        capacity = link.capacity();
        peers.push(Peer {
            link,
            unsent: Chunks::new(&partition, owner, capacity),
            unreturned: Cursor::start(owner),
        });
    }
    let scratch = aligned(scratch, capacity);
    let mut unfolded = Chunks::new(&partition, me, capacity);
    let lent = matches!(partition.shares, Shares::Even { .. });
    let overlapping = matches!(partition.shares, Shares::Whole);

    drive(|| {
        let mut moved = false;
        for Peer { link, unsent, .. } in &mut peers {
            if !unsent.is_done() && link.has_room() {
                let chunk = unsent.take(&partition, capacity);
                link.send(chunk.len, lent, |slot| partition.encode(chunk, slot));
                moved = true;
            }
        }
        // Where segments overlap, a fold overwrites values that must have been sent first.
        let folded = unfolded.taken;
        let is_ready = |peer: &mut Peer<'_>| {
            (!overlapping || peer.unsent.taken > folded) && peer.link.peek().is_some()
        };
        if !unfolded.is_done() && peers.iter_mut().all(is_ready) {
            let chunk = unfolded.take(&partition, capacity);
            fold(&mut partition, chunk, &mut peers, me, lent, scratch);
            peers.iter_mut().for_each(|peer| peer.link.finish(lent));
            moved = true;
        }
        for Peer { link, unreturned, .. } in &mut peers {
            moved |= link.reclaim(|slot| {
                let chunk = partition.take_chunk(unreturned, capacity);
                partition.decode(chunk, slot);
            });
        }
        let done = unfolded.is_done()
            && peers.iter().all(|peer| peer.unsent.is_done() && !peer.link.has_lent());
        Ok(Step::new(done, moved))
    })
    .await
}

/// Folds the slot that each peer has sent with this rank's own values, which are operand `me`.
fn fold(
    partition: &mut Partition<'_, '_>,
    chunk: Chunk,
    peers: &mut [Peer<'_>],
    me: usize,
    lent: bool,
    scratch: &mut [u8],
) {
    let mut pieces = chunk.pieces();
    while let Some(piece) = pieces.next(partition) {
        let tensor = &mut partition.tensors[piece.tensor];
        let reduction = tensor.reduction;
        let mut fold_with = |own: &mut [u8]| {
            let mut operands = SmallVec::<[Operand<'_>; 8]>::new();
            for peer in &mut *peers {
                let values =
                    &mut peer.link.peek().expect("every peer's chunk is here")[piece.bytes.clone()];
                operands.push(if lent { Operand::Update(values) } else { Operand::Read(values) });
            }
            operands.insert(me, Operand::Update(own));
            reduction.fold_all(&mut operands);
        };
        if tensor.is_direct() {
            fold_with(tensor.output(&piece));
        } else {
            let wire = &mut scratch[..piece.bytes.len()];
            reduction.encode(tensor.input(&piece), wire);
            fold_with(wire);
            reduction.decode(wire, tensor.output(&piece));
        }
    }
}
