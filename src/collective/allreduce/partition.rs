//! How the tensors of a batch are cut up for a reduction.
//!
//! - A *share* is the range of a tensor's elements that one participant, its *owner*, reduces.
//! - An owner's *segment* is its shares of all tensors, in the order of the batch.
//! - A *chunk* is a stretch of a segment that is small enough to be sent in one message. It holds
//!   wire values, which are the elements as [`Reduction::encode`] writes them.
//! - A *piece* is the part of a chunk that belongs to one tensor.
//!
//! For example, with two owners and the tensors `a` and `b` of 64 elements each, the segment of
//! owner 1 is `a[32..64]` followed by `b[32..64]`. A chunk of 48 elements at its start has the
//! pieces `a[32..64]` and `b[32..48]`.
//!
//! Between hosts, a share depends only on its own tensor, never on the rest of the batch. So fusion
//! changes neither who reduces an element nor the order of summation. Within a host that order does not
//! depend on the owner.

use std::ops::Range;

use kernels::Reduction;

/// Even shares start at multiples of this many elements, so that a small tensor is not cut into
/// many tiny shares.
const GRANULE: usize = 32;

/// One tensor of a batch of reductions, as this participant holds it.
pub(crate) struct Tensor<'a> {
    pub reduction: Reduction,
    pub data: Data<'a>,
}

pub(crate) enum Data<'a> {
    /// The result replaces the input.
    InPlace(&'a mut [u8]),
    /// `input` is only read, and `output` takes the result from element `first` on. In an
    /// allreduce, `first` is 0 and `output` takes the whole result. In a reducescatter, `output`
    /// takes this rank's share of the input's `rows` rows. In a reduce, it is empty on every rank but the root.
    OutOfPlace { input: &'a [u8], rows: usize, output: &'a mut [u8], first: usize },
}

impl Tensor<'_> {
    fn len(&self) -> usize {
        self.all_input().len() >> self.reduction.element_size().ilog2()
    }

    pub(super) fn wire_bytes(&self) -> usize {
        self.len() * self.reduction.wire_size()
    }

    fn all_input(&self) -> &[u8] {
        match &self.data {
            Data::InPlace(data) => data,
            Data::OutOfPlace { input, .. } => input,
        }
    }

    pub(super) fn input(&self, piece: &Piece) -> &[u8] {
        let size = self.reduction.element_size();
        &self.all_input()[piece.elements.start * size..piece.elements.end * size]
    }

    pub(super) fn output(&mut self, piece: &Piece) -> &mut [u8] {
        let size = self.reduction.element_size();
        let (output, first) = match &mut self.data {
            Data::InPlace(data) => (data, 0),
            Data::OutOfPlace { output, first, .. } => (output, *first),
        };
        &mut output[(piece.elements.start - first) * size..(piece.elements.end - first) * size]
    }

    /// The piece of a tensor that is not reduced in place, and the memory for its result.
    pub(super) fn input_and_output(&mut self, piece: &Piece) -> (&[u8], &mut [u8]) {
        let Data::OutOfPlace { input, .. } = self.data else { unreachable!("it is in place") };
        let size = self.reduction.element_size();
        (&input[piece.elements.start * size..piece.elements.end * size], self.output(piece))
    }

    /// Writes this rank's values of the piece to `wire`, which is as long as the piece.
    pub(super) fn encode(&self, piece: &Piece, wire: &mut [u8]) {
        self.reduction.encode(self.input(piece), wire);
    }

    /// Stores the result for the piece, which `wire` holds as wire values.
    pub(super) fn decode(&mut self, piece: &Piece, wire: &[u8]) {
        let reduction = self.reduction;
        reduction.decode(wire, self.output(piece));
    }

    /// Whether the caller's memory can be reduced in place, sent from and received into, with no
    /// encoding and no copy.
    pub(super) fn is_direct(&self) -> bool {
        self.reduction.is_plain() && matches!(self.data, Data::InPlace(_))
    }
}

/// Which elements of a tensor each owner reduces.
#[derive(Clone, Copy)]
pub(super) enum Shares<'a> {
    /// Every participant owns all of every tensor.
    Whole,
    /// Each tensor is cut into shares of about equal size.
    Even { owners: usize },
    /// Owner `i` has the whole tensors `bounds[i]..bounds[i + 1]`.
    Tensors { bounds: &'a [usize] },
    /// The rows that a reducescatter gives to each rank. `set_ranks` has each owner's rank within
    /// the process set, which has `size` ranks.
    Rows { set_ranks: &'a [usize], size: usize },
    /// The root of a reduce owns everything.
    Root(usize),
}

/// The rows that `rank` gets when `rows` rows are divided among `size` ranks. The first
/// `rows % size` ranks get one row more than the others.
pub fn row_share(rows: usize, rank: usize, size: usize) -> Range<usize> {
    let start = |rank: usize| rank * (rows / size) + rank.min(rows % size);
    start(rank)..start(rank + 1)
}

/// The elements that `owner` gets when `len` elements are divided evenly among `owners` owners.
pub(super) fn even_share(len: usize, owner: usize, owners: usize) -> Range<usize> {
    let granules = row_share(len.div_ceil(GRANULE), owner, owners);
    len.min(granules.start * GRANULE)..len.min(granules.end * GRANULE)
}

/// The tensors of a batch, and the rule that divides them into shares.
pub(super) struct Partition<'a, 'data> {
    pub tensors: &'a mut [Tensor<'data>],
    pub shares: Shares<'a>,
}

/// A position in an owner's segment.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    owner: usize,
    tensor: usize,
    /// How many elements of that tensor's share come before the position.
    passed: usize,
}

impl Cursor {
    pub fn start(owner: usize) -> Self {
        Self { owner, tensor: 0, passed: 0 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub start: Cursor,
    /// The size on the wire in bytes. A chunk that is taken at the end of a segment has size 0.
    pub len: usize,
}

pub(super) struct Piece {
    /// The tensor's index in the batch.
    pub tensor: usize,
    pub elements: Range<usize>,
    /// Where the piece lies in its chunk.
    pub bytes: Range<usize>,
}

/// Walks through the pieces of a chunk. It is not an `Iterator`, because an iterator would borrow
/// the tensors throughout, and callers write to the tensors between two pieces.
pub(super) struct Pieces {
    cursor: Cursor,
    used: usize,
    capacity: usize,
}

impl Chunk {
    pub fn pieces(self) -> Pieces {
        Pieces { cursor: self.start, used: 0, capacity: self.len }
    }
}

impl Pieces {
    pub fn next(&mut self, partition: &Partition<'_, '_>) -> Option<Piece> {
        let cursor = &mut self.cursor;
        let mut tensors = &*partition.tensors;
        if let Shares::Tensors { bounds } = partition.shares {
            cursor.tensor = cursor.tensor.max(bounds[cursor.owner]);
            tensors = &tensors[..bounds[cursor.owner + 1]];
        }
        while self.used < self.capacity {
            let tensor = tensors.get(cursor.tensor)?;
            let share = partition.share(tensor, cursor.owner);
            let start = share.start + cursor.passed;
            let wire_size = tensor.reduction.wire_size();
            let count = (share.end - start).min((self.capacity - self.used) >> wire_size.ilog2());
            let piece = Piece {
                tensor: cursor.tensor,
                elements: start..start + count,
                bytes: self.used..self.used + count * wire_size,
            };
            self.used = piece.bytes.end;
            cursor.passed += count;
            if piece.elements.end == share.end {
                cursor.tensor += 1;
                cursor.passed = 0;
            } else if count == 0 {
                break;
            }
            if count > 0 {
                return Some(piece);
            }
        }
        None
    }
}

impl Partition<'_, '_> {
    fn share(&self, tensor: &Tensor<'_>, owner: usize) -> Range<usize> {
        let len = tensor.len();
        match (self.shares, &tensor.data) {
            (Shares::Even { owners }, _) => even_share(len, owner, owners),
            (Shares::Rows { set_ranks, size }, &Data::OutOfPlace { rows, .. }) if len > 0 => {
                let share = row_share(rows, set_ranks[owner], size);
                share.start * (len / rows)..share.end * (len / rows)
            }
            (Shares::Root(root), _) if owner != root => 0..0,
            _ => 0..len,
        }
    }

    /// Returns the longest chunk at `cursor` that fits into `capacity` bytes, and moves the cursor
    /// past it.
    pub fn take_chunk(&self, cursor: &mut Cursor, capacity: usize) -> Chunk {
        let mut pieces = Pieces { cursor: *cursor, used: 0, capacity };
        while pieces.next(self).is_some() {}
        Chunk { start: std::mem::replace(cursor, pieces.cursor), len: pieces.used }
    }

    /// The memory for the results of a chunk's pieces.
    pub fn outputs(&mut self, pieces: &[Piece]) -> impl Iterator<Item = &mut [u8]> {
        let mut tensors = self.tensors.iter_mut();
        let mut passed = 0;
        pieces.iter().map(move |piece| {
            let skipped = piece.tensor - std::mem::replace(&mut passed, piece.tensor + 1);
            tensors.nth(skipped).expect("each piece is of a later tensor").output(piece)
        })
    }

    /// Writes this rank's values of the chunk to `wire`.
    pub fn encode(&self, chunk: Chunk, wire: &mut [u8]) {
        let mut pieces = chunk.pieces();
        while let Some(piece) = pieces.next(self) {
            self.tensors[piece.tensor].encode(&piece, &mut wire[piece.bytes.clone()]);
        }
    }

    /// Stores the result for the chunk, which `wire` holds as wire values.
    pub fn decode(&mut self, chunk: Chunk, wire: &[u8]) {
        let mut pieces = chunk.pieces();
        while let Some(piece) = pieces.next(self) {
            self.tensors[piece.tensor].decode(&piece, &wire[piece.bytes.clone()]);
        }
    }
}
