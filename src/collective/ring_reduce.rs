//! Pipelined ring reduction over any links.
//!
//! A chunk starts at the participant after its owner and makes `n - 1` *hops*, gaining one rank's
//! values with each, until it is final at its owner. For an allreduce it makes `n - 1` more, and
//! each participant keeps a copy. So at hop `h` everyone sends a chunk of the segment `h + 1`
//! places back, and receives one of the segment `h + 2` places back, which it sends at hop `h + 1`.
//!
//! Several chunks of each segment, one to a *lane*, go round together, so that the link is busy
//! while a chunk is folded. A *transfer* is one lane's hop. With `w` lanes, what arrives as
//! transfer `t` leaves as transfer `t + w`, and `2 w` buffers are enough.

use std::io::{IoSlice, IoSliceMut};

use super::partition::{Chunk, Cursor, Partition, Piece, Shares};
use super::{Team, aligned};
use crate::error::Result;
use crate::protocol::Rank;
use crate::reduce::Operand;
use crate::transport::{Mesh, Step, drive};

const CHUNK_BYTES: usize = 256 << 10;
const LANES: usize = 4;

/// The progress of sending, or of receiving.
struct Direction {
    peer: Rank,
    /// For each hop, how far its segment has come.
    cursors: Vec<Cursor>,
    /// How many transfers are complete.
    done: usize,
    /// The transfer under way, and how many of its bytes have moved.
    current: Option<(Chunk, usize)>,
}

struct Ring<'a, 'p, 'data> {
    mesh: &'a mut Mesh,
    partition: Partition<'p, 'data>,
    /// The hop at which a chunk reaches its owner.
    last_fold: usize,
    /// For each hop up to that, how many ranks' values arrive folded. Then how many are added here.
    earlier: Vec<usize>,
    weight: usize,
    hops: usize,
    lanes: usize,
    transfers: usize,
    sending: Direction,
    receiving: Direction,
    buffers: &'a mut [u8],
    /// This rank's values of a piece, where they need encoding.
    encoded: &'a mut [u8],
}

pub(super) async fn run(mut team: Team<'_>, partition: Partition<'_, '_>) -> Result<()> {
    let (next, previous) = (team.after(1), team.before(1));
    team.connect([next, previous]).await?;

    let count_chunks = |owner| {
        let mut cursor = Cursor::start(owner);
        std::iter::repeat_with(|| partition.take_chunk(&mut cursor, CHUNK_BYTES))
            .take_while(|chunk| chunk.len > 0)
            .count()
    };
    let chunks = (0..team.len()).map(count_chunks).max().unwrap_or(0);
    let lanes = chunks.clamp(1, LANES);
    let hops =
        (team.len() - 1) * if matches!(partition.shares, Shares::Rows { .. }) { 1 } else { 2 };
    let [sending, receiving] = [(next, 1), (previous, 2)].map(|(peer, lag)| Direction {
        peer: team.lineup.ranks[peer],
        cursors: (0..hops).map(|hop| Cursor::start(team.before(hop + lag))).collect(),
        done: 0,
        current: None,
    });
    let last_fold = team.len() - 2;
    let weights = &team.lineup.weights;
    let earlier = (1..team.len()).scan(0, |sum, back| {
        *sum += weights[team.before(back)];
        Some(*sum)
    });
    let (earlier, weight) = (earlier.collect(), weights[team.lineup.me]);
    let (encoded, buffers) =
        aligned(team.scratch, (1 + 2 * lanes) * CHUNK_BYTES).split_at_mut(CHUNK_BYTES);
    let transfers = chunks.div_ceil(lanes) * lanes * hops;
    let mut ring = Ring {
        mesh: team.mesh,
        partition,
        last_fold,
        earlier,
        weight,
        hops,
        lanes,
        transfers,
        sending,
        receiving,
        buffers,
        encoded,
    };

    drive(|| {
        let moved = ring.send()? | ring.receive()?;
        Ok(Step::new(ring.sending.done == transfers && ring.receiving.done == transfers, moved))
    })
    .await
}

impl Ring<'_, '_, '_> {
    fn send(&mut self) -> Result<bool> {
        let transfer = self.sending.done;
        if transfer == self.transfers || transfer >= self.receiving.done + self.lanes {
            return Ok(false);
        }
        let hop = transfer / self.lanes % self.hops;
        let is_new = self.sending.current.is_none();
        let (chunk, sent) = self.sending.resume(&self.partition, hop);
        let direct = self.direct_piece(chunk).filter(|_| hop == 0 || hop > self.last_fold);
        let buffer = &mut self.buffers[transfer % (2 * self.lanes) * CHUNK_BYTES..][..chunk.len];
        let bytes = match direct {
            Some(piece) => self.partition.tensors[piece.tensor].input(&piece),
            None => {
                if is_new && hop == 0 {
                    self.partition.encode(chunk, buffer);
                }
                buffer
            }
        };
        let count = if chunk.len == 0 {
            0
        } else {
            self.mesh.write(self.sending.peer, &[IoSlice::new(&bytes[sent..])])?
        };
        Ok(self.sending.advance(count) || count > 0)
    }

    fn receive(&mut self) -> Result<bool> {
        let transfer = self.receiving.done;
        if transfer == self.transfers || transfer >= self.sending.done + self.lanes {
            return Ok(false);
        }
        let hop = transfer / self.lanes % self.hops;
        let (chunk, received) = self.receiving.resume(&self.partition, hop);
        let direct = self.direct_piece(chunk).filter(|_| hop > self.last_fold);
        let buffer = &mut self.buffers[(transfer + self.lanes) % (2 * self.lanes) * CHUNK_BYTES..]
            [..chunk.len];
        let bytes = match &direct {
            Some(piece) => self.partition.tensors[piece.tensor].output(piece),
            None => &mut *buffer,
        };
        let count = if chunk.len == 0 {
            0
        } else {
            self.mesh.read(self.receiving.peer, &mut [IoSliceMut::new(&mut bytes[received..])])?
        };
        if !self.receiving.advance(count) {
            return Ok(count > 0);
        }
        if hop <= self.last_fold {
            let ranks = [self.earlier[hop], self.weight];
            fold(&mut self.partition, chunk, buffer, self.encoded, ranks, hop == self.last_fold);
        } else if direct.is_none() {
            self.partition.decode(chunk, buffer);
        }
        Ok(true)
    }

    /// The chunk's only piece, if the link can use the caller's memory for it.
    fn direct_piece(&self, chunk: Chunk) -> Option<Piece> {
        let piece = chunk.pieces().next(&self.partition)?;
        (piece.bytes.len() == chunk.len && self.partition.tensors[piece.tensor].is_direct())
            .then_some(piece)
    }
}

impl Direction {
    fn resume(&mut self, partition: &Partition<'_, '_>, hop: usize) -> (Chunk, usize) {
        *self
            .current
            .get_or_insert_with(|| (partition.take_chunk(&mut self.cursors[hop], CHUNK_BYTES), 0))
    }

    /// Returns whether these bytes complete the transfer.
    fn advance(&mut self, count: usize) -> bool {
        let complete = self.current.take_if(|(chunk, moved)| {
            *moved += count;
            *moved == chunk.len
        });
        self.done += usize::from(complete.is_some());
        complete.is_some()
    }
}

/// Folds this participant's values, which are those of `weight` ranks, into `partial`, which holds
/// those of `earlier` ranks. The owner also stores the result.
fn fold(
    partition: &mut Partition<'_, '_>,
    chunk: Chunk,
    partial: &mut [u8],
    encoded: &mut [u8],
    [earlier, weight]: [usize; 2],
    is_owner: bool,
) {
    let mut pieces = chunk.pieces();
    while let Some(piece) = pieces.next(partition) {
        let tensor = &mut partition.tensors[piece.tensor];
        let (reduction, direct) = (tensor.reduction, tensor.is_direct());
        let partial = &mut partial[piece.bytes.clone()];
        let own = if direct && is_owner {
            Operand::Update(tensor.output(&piece))
        } else if reduction.is_plain() {
            Operand::Read(tensor.input(&piece))
        } else {
            let encoded = &mut encoded[..partial.len()];
            reduction.encode(tensor.input(&piece), encoded);
            Operand::Read(encoded)
        };
        reduction.fold_hop(&mut [Operand::Update(partial), own], earlier, weight);
        if is_owner && !direct {
            reduction.decode(partial, tensor.output(&piece));
        }
    }
}
