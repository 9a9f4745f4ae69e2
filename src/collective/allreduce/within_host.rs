//! Allreduce, reducescatter and reduce among the ranks of one host. Values are always combined in
//! rank order.
//!
//! A link in shared memory is a queue of *slots*, and a slot holds one chunk. Every rank sends each
//! owner its values for that owner's segment. The owner reduces the slots of all ranks in one pass.
//!
//! For a large allreduce the senders *lend* their slots: the owner writes the result over the
//! values and gives the slots back, and the senders copy the result out. For a small allreduce
//! every rank owns everything and computes the whole result itself, which saves that second hop.

use kernels::Operand;
use proto::Rank;
use smallvec::SmallVec;

use super::partition::{Chunk, Cursor, Partition, Shares};
use crate::collective::Topology;
use crate::collective::context::{Context, aligned, check_slot};
use crate::error::Result;
use crate::transport::{ShmLink, Step, drive};

/// The chunk size for a rank that has no peer on its host, and so no link to take the size from.
pub(super) const DEFAULT_CAPACITY: usize = 64 << 10;

/// The chunks of one segment, in order.
struct Chunks {
    next: Chunk,
    /// The position after `next`.
    cursor: Cursor,
    /// How many chunks came before `next`.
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
    rank: Rank,
    link: &'a mut ShmLink,
    /// The chunks of the peer's segment that this rank has yet to send.
    unsent: Chunks,
    /// The position in the peer's segment of the next result that will come back in a lent slot.
    unreturned: Cursor,
}

pub(super) async fn run(context: Context<'_>, mut partition: Partition<'_, '_>) -> Result<()> {
    let Context { mesh, topology: &Topology { ref ranks, me, .. }, scratch, .. } = context;
    let owners = (0..ranks.len()).filter(|&owner| owner != me);
    let mut capacity = DEFAULT_CAPACITY;
    let mut peers = SmallVec::<[Peer<'_>; 3]>::new();
    for (owner, link) in owners.clone().zip(mesh.shm_links(owners.map(|owner| ranks[owner]))) {
        capacity = link.capacity();
        let unsent = Chunks::new(&partition, owner, capacity);
        peers.push(Peer { rank: ranks[owner], link, unsent, unreturned: Cursor::start(owner) });
    }
    let scratch = aligned(scratch, capacity);
    let mut unreduced = Chunks::new(&partition, me, capacity);
    let lent = matches!(partition.shares, Shares::Even { .. } | Shares::Tensors { .. });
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
        // If every rank owns everything, reducing a chunk overwrites values that the peers need.
        // So that chunk must have been sent to all peers first.
        let reduced = unreduced.taken;
        let is_ready = |peer: &mut Peer<'_>| {
            (!overlapping || peer.unsent.taken > reduced) && peer.link.peek().is_some()
        };
        if !unreduced.is_done() && peers.iter_mut().all(is_ready) {
            let chunk = unreduced.take(&partition, capacity);
            for Peer { rank, link, .. } in &mut peers {
                check_slot(link.peek().expect("every peer's chunk is here"), chunk.len, *rank)?;
            }
            reduce_chunk(&mut partition, chunk, &mut peers, me, lent, scratch);
            peers.iter_mut().for_each(|peer| peer.link.finish(lent));
            moved = true;
        }
        for Peer { link, unreturned, .. } in &mut peers {
            moved |= link.reclaim(|slot| {
                let chunk = partition.take_chunk(unreturned, capacity);
                partition.decode(chunk, slot);
            });
        }
        let done = unreduced.is_done()
            && peers.iter().all(|peer| peer.unsent.is_done() && !peer.link.has_lent());
        Ok(Step::new(done, moved))
    })
    .await
}

/// Reduces one chunk of this rank's segment, for which each peer has sent a slot. This rank's own
/// values are operand number `me`, which keeps the operands in rank order.
fn reduce_chunk(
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
        let mut operands = SmallVec::<[Operand<'_>; 8]>::new();
        for peer in &mut *peers {
            let values =
                &mut peer.link.peek().expect("every peer's chunk is here")[piece.bytes.clone()];
            operands.push(if lent { Operand::Update(values) } else { Operand::Read(values) });
        }
        let wire = &mut scratch[..piece.bytes.len()];
        if tensor.is_direct() {
            operands.insert(me, Operand::Update(tensor.output(&piece)));
        } else if reduction.is_plain() {
            let (input, output) = tensor.input_and_output(&piece);
            operands.insert(me, Operand::Read(input));
            operands.push(Operand::Write(output));
        } else {
            tensor.encode(&piece, wire);
            operands.insert(me, Operand::Update(wire));
        }
        reduction.reduce_all(&mut operands);
        drop(operands);
        if !reduction.is_plain() {
            tensor.decode(&piece, wire);
        }
    }
}
