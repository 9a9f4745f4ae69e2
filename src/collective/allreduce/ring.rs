//! Allreduce, reducescatter and reduce around a pipelined ring. It works over any kind of link.
//!
//! With `n` participants, a chunk starts at the participant after its owner and makes `n - 1`
//! *hops*. After each hop the receiver reduces its own values into the chunk, so the chunk is final
//! when it reaches its owner. For an allreduce the chunk makes `n - 1` more hops, and each
//! participant keeps a copy. So at hop `h`, every participant sends a chunk whose owner is `h + 1`
//! steps before it on the ring. It receives a chunk whose owner is `h + 2` steps before it, and
//! sends that at hop `h + 1`.
//!
//! Several chunks of each segment go around together, so that the link stays busy while one of them
//! is reduced. Their number is the pipeline's *depth*, and one hop of one chunk is a *transfer*.
//! What arrives as transfer `t` leaves as transfer `t + depth`, so `2 * depth` buffers are enough.

use std::io::{IoSlice, IoSliceMut};

use kernels::Operand;
use proto::Rank;
use smallvec::{SmallVec, smallvec};

use super::partition::{Chunk, Cursor, Partition, Piece, Shares};
use crate::collective::Topology;
use crate::collective::context::{Context, aligned};
use crate::error::Result;
use crate::transport::{Mesh, Step, drive};

const CHUNK_BYTES: usize = 256 << 10;
/// The most chunks of one segment that are on the ring at once, unless the links are long.
/// More would push the chunks out of the cache before they are reduced.
const DEPTH: usize = 2;
/// A chunk with more pieces than this is copied, which is quicker than a call with so many slices.
const MOST_PIECES: usize = 32;

/// How far the sending, or the receiving, has come.
struct Direction {
    peer: Rank,
    /// For each hop, the position of the next chunk in the segment that makes this hop.
    cursors: Vec<Cursor>,
    /// How many transfers are complete.
    done: usize,
    /// The transfer under way, and how many of its bytes have moved.
    current: Option<(Chunk, usize)>,
}

struct Ring<'a, 'p, 'data> {
    mesh: &'a mut Mesh,
    partition: Partition<'p, 'data>,
    /// An entry for each hop on a chunk's way to its owner: how many ranks' values the chunk holds
    /// when it arrives here, and how many this participant adds.
    counts: Vec<[usize; 2]>,
    depth: usize,
    /// How many transfers this participant makes in each direction.
    transfers: usize,
    sending: Direction,
    receiving: Direction,
    /// Room for `2 * depth` chunks.
    buffers: &'a mut [u8],
    /// Room for this rank's values of a piece, if they need encoding.
    encoded: &'a mut [u8],
}

pub(super) async fn run(mut context: Context<'_>, partition: Partition<'_, '_>) -> Result<()> {
    let Topology { ranks, me, rank_counts, .. } = context.topology;
    let size = context.len();
    // The participant that is so many steps before this one on the ring.
    let before = |steps: usize| (me + size - steps % size) % size;
    let (next, previous) = (before(size - 1), before(1));
    context.connect([next, previous].into_iter()).await?;

    let count_chunks = |owner| {
        let mut cursor = Cursor::start(owner);
        (0..).take_while(|_| partition.take_chunk(&mut cursor, CHUNK_BYTES).len > 0).count()
    };
    let chunks = (0..size).map(count_chunks).max().unwrap_or(0);
    let depth = chunks.clamp(1, DEPTH * context.pipeline_factor());
    let ends_at_owner = matches!(partition.shares, Shares::Rows { .. } | Shares::Root(_));
    let hops = (size - 1) * if ends_at_owner { 1 } else { 2 };
    let [sending, receiving] = [(next, 1), (previous, 2)].map(|(peer, lag)| Direction {
        peer: ranks[peer],
        cursors: (0..hops).map(|hop| Cursor::start(before(hop + lag))).collect(),
        done: 0,
        current: None,
    });
    let counts = (1..size).scan(0, |earlier, steps| {
        *earlier += rank_counts[before(steps)];
        Some([*earlier, rank_counts[*me]])
    });
    let mesh = context.mesh;
    let counts = counts.collect();
    let (encoded, buffers) =
        aligned(context.scratch, (1 + 2 * depth) * CHUNK_BYTES).split_at_mut(CHUNK_BYTES);
    let transfers = chunks.div_ceil(depth) * depth * hops;
    let mut ring =
        Ring { mesh, partition, counts, depth, transfers, sending, receiving, buffers, encoded };

    drive(|| {
        let moved = ring.send()? | ring.receive()?;
        Ok(Step::new(ring.sending.done == transfers && ring.receiving.done == transfers, moved))
    })
    .await
}

impl Ring<'_, '_, '_> {
    /// Sends what the link takes of the current transfer. Returns whether anything happened.
    fn send(&mut self) -> Result<bool> {
        let transfer = self.sending.done;
        if transfer == self.transfers || transfer >= self.receiving.done + self.depth {
            return Ok(false);
        }
        let hop = transfer / self.depth % self.sending.cursors.len();
        let is_new = self.sending.current.is_none();
        let (chunk, sent) = self.sending.resume(&self.partition, hop);
        let direct = self.direct_pieces(chunk).filter(|_| hop == 0 || hop >= self.counts.len());
        let buffer = &mut self.buffers[transfer % (2 * self.depth) * CHUNK_BYTES..][..chunk.len];
        let mut parts: SmallVec<[IoSlice<'_>; 4]> = match &direct {
            Some(pieces) if hop == 0 => {
                let input = |piece: &Piece| self.partition.tensors[piece.tensor].input(piece);
                pieces.iter().map(input).map(IoSlice::new).collect()
            }
            Some(pieces) => self.partition.outputs(pieces).map(|it| IoSlice::new(it)).collect(),
            None => {
                if is_new && hop == 0 {
                    self.partition.encode(chunk, buffer);
                }
                smallvec![IoSlice::new(buffer)]
            }
        };
        let mut unsent = &mut parts[..];
        IoSlice::advance_slices(&mut unsent, sent);
        let count = if chunk.len == 0 { 0 } else { self.mesh.write(self.sending.peer, unsent)? };
        Ok(self.sending.advance(count) || count > 0)
    }

    /// Receives what has come of the current transfer, and reduces or stores the chunk once it is
    /// complete. Returns whether anything happened.
    fn receive(&mut self) -> Result<bool> {
        let transfer = self.receiving.done;
        if transfer == self.transfers || transfer >= self.sending.done + self.depth {
            return Ok(false);
        }
        let hop = transfer / self.depth % self.receiving.cursors.len();
        let (chunk, received) = self.receiving.resume(&self.partition, hop);
        let direct = self.direct_pieces(chunk).filter(|_| hop >= self.counts.len());
        let start = (transfer + self.depth) % (2 * self.depth) * CHUNK_BYTES;
        let buffer = &mut self.buffers[start..][..chunk.len];
        let mut parts: SmallVec<[IoSliceMut<'_>; 4]> = match &direct {
            Some(pieces) => self.partition.outputs(pieces).map(IoSliceMut::new).collect(),
            None => smallvec![IoSliceMut::new(buffer)],
        };
        let mut unfilled = &mut parts[..];
        IoSliceMut::advance_slices(&mut unfilled, received);
        let count =
            if chunk.len == 0 { 0 } else { self.mesh.read(self.receiving.peer, unfilled)? };
        drop(parts);
        if !self.receiving.advance(count) {
            return Ok(count > 0);
        }
        if let Some(&counts) = self.counts.get(hop) {
            let is_owner = hop + 1 == self.counts.len();
            reduce_chunk(&mut self.partition, chunk, buffer, self.encoded, counts, is_owner);
        } else if direct.is_none() {
            self.partition.decode(chunk, buffer);
        }
        Ok(true)
    }

    /// Returns the chunk's pieces if the link should use the caller's memory for them.
    fn direct_pieces(&self, chunk: Chunk) -> Option<SmallVec<[Piece; 4]>> {
        let mut walk = chunk.pieces();
        let mut pieces = SmallVec::new();
        while let Some(piece) = walk.next(&self.partition) {
            if pieces.len() == MOST_PIECES
                || !self.partition.tensors[piece.tensor].reduction.is_plain()
            {
                return None;
            }
            pieces.push(piece);
        }
        Some(pieces)
    }
}

impl Direction {
    /// Returns the transfer under way. If there is none, it starts one with the hop's next chunk.
    fn resume(&mut self, partition: &Partition<'_, '_>, hop: usize) -> (Chunk, usize) {
        *self
            .current
            .get_or_insert_with(|| (partition.take_chunk(&mut self.cursors[hop], CHUNK_BYTES), 0))
    }

    /// Notes that `count` more bytes have moved, and returns whether they complete the transfer.
    fn advance(&mut self, count: usize) -> bool {
        let complete = self.current.take_if(|(chunk, moved)| {
            *moved += count;
            *moved == chunk.len
        });
        if complete.is_some() {
            self.done += 1;
        }
        complete.is_some()
    }
}

/// Reduces this participant's values, which are those of `more` ranks, into `partial`, which holds
/// the values of `earlier` ranks. The chunk's owner also stores the result.
fn reduce_chunk(
    partition: &mut Partition<'_, '_>,
    chunk: Chunk,
    partial: &mut [u8],
    encoded: &mut [u8],
    [earlier, more]: [usize; 2],
    is_owner: bool,
) {
    let mut pieces = chunk.pieces();
    while let Some(piece) = pieces.next(partition) {
        let tensor = &mut partition.tensors[piece.tensor];
        let reduction = tensor.reduction;
        let direct = tensor.is_direct();
        let partial = &mut partial[piece.bytes.clone()];
        let own = if direct && is_owner {
            Operand::Update(tensor.output(&piece))
        } else if reduction.is_plain() {
            Operand::Read(tensor.input(&piece))
        } else {
            let encoded = &mut encoded[..partial.len()];
            tensor.encode(&piece, encoded);
            Operand::Read(encoded)
        };
        reduction.reduce_hop(&mut [Operand::Update(partial), own], earlier, more);
        if is_owner && !direct {
            tensor.decode(&piece, partial);
        }
    }
}
