//! How a batch of reductions is cut up.
//!
//! Each participant *owns* a *share* of every tensor, and its shares in order form its *segment*.
//! A segment travels in *chunks* of bounded size, and a chunk holds *pieces* of one or more shares
//! as wire values. A share depends on its own tensor and never on the batch, so fusion changes
//! neither who reduces an element nor in which order.

use std::ops::Range;

use crate::reduce::Reduction;

/// Even shares start at multiples of this many elements, so that small tensors are not shredded.
const GRANULE: usize = 32;

pub(crate) struct Tensor<'a> {
    pub reduction: Reduction,
    pub data: Data<'a>,
}

pub(crate) enum Data<'a> {
    InPlace(&'a mut [u8]),
    /// `output` takes this rank's share of `input`, which starts at element `first`.
    Scatter {
        input: &'a [u8],
        rows: usize,
        output: &'a mut [u8],
        first: usize,
    },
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
            Data::Scatter { input, .. } => input,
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
            Data::Scatter { output, first, .. } => (output, *first),
        };
        &mut output[(piece.elements.start - first) * size..(piece.elements.end - first) * size]
    }

    /// Whether the caller's memory can be folded, sent and received into as it is.
    pub(super) fn is_direct(&self) -> bool {
        self.reduction.is_plain() && matches!(self.data, Data::InPlace(_))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Shares<'a> {
    /// Everyone owns everything.
    Whole,
    Even {
        owners: usize,
    },
    /// Each owns a run of whole tensors, from its entry here up to the next one's.
    Runs(&'a [usize]),
    /// As reducescatter defines them. `places` has each owner's rank in a process set of `size`.
    Rows {
        places: &'a [usize],
        size: usize,
    },
}

/// The rows of the rank at `place` of `size`. The first `rows % size` ranks get one more.
pub(crate) fn row_share(rows: usize, place: usize, size: usize) -> Range<usize> {
    let start = |place: usize| place * (rows / size) + place.min(rows % size);
    start(place)..start(place + 1)
}

/// The elements of the `owner`-th of `owners`.
pub(super) fn even_share(len: usize, owner: usize, owners: usize) -> Range<usize> {
    let granules = row_share(len.div_ceil(GRANULE), owner, owners);
    len.min(granules.start * GRANULE)..len.min(granules.end * GRANULE)
}

pub(super) struct Partition<'a, 'data> {
    pub tensors: &'a mut [Tensor<'data>],
    pub shares: Shares<'a>,
}

/// A place in a segment.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    owner: usize,
    tensor: usize,
    /// How many elements of that tensor's share lie behind.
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
    /// Bytes on the wire; 0 beyond the end of the segment.
    pub len: usize,
}

pub(super) struct Piece {
    pub tensor: usize,
    pub elements: Range<usize>,
    /// Where it lies in its chunk.
    pub bytes: Range<usize>,
}

/// Walks through the pieces of a chunk without borrowing the tensors in between.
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
        if let Shares::Runs(bounds) = partition.shares {
            cursor.tensor = cursor.tensor.max(bounds[cursor.owner]);
            tensors = &tensors[..bounds[cursor.owner + 1]];
        }
        while self.used < self.capacity {
            let tensor = tensors.get(cursor.tensor)?;
            let share = partition.share(tensor, cursor.owner);
            let (start, wire_size) = (share.start + cursor.passed, tensor.reduction.wire_size());
            let count = (share.end - start).min((self.capacity - self.used) >> wire_size.ilog2());
            let piece = Piece {
                tensor: cursor.tensor,
                elements: start..start + count,
                bytes: self.used..self.used + count * wire_size,
            };
            self.used = piece.bytes.end;
            cursor.passed += count;
            if piece.elements.end == share.end {
                (cursor.tensor, cursor.passed) = (cursor.tensor + 1, 0);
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
            (Shares::Rows { places, size }, &Data::Scatter { rows, .. }) if len > 0 => {
                let share = row_share(rows, places[owner], size);
                share.start * (len / rows)..share.end * (len / rows)
            }
            _ => 0..len,
        }
    }

    /// Takes as much from the cursor on as fits into `capacity` bytes.
    pub fn take_chunk(&self, cursor: &mut Cursor, capacity: usize) -> Chunk {
        let mut pieces = Pieces { cursor: *cursor, used: 0, capacity };
        while pieces.next(self).is_some() {}
        Chunk { start: std::mem::replace(cursor, pieces.cursor), len: pieces.used }
    }

    /// Writes this rank's values of the chunk to `wire`.
    pub fn encode(&self, chunk: Chunk, wire: &mut [u8]) {
        let mut pieces = chunk.pieces();
        while let Some(piece) = pieces.next(self) {
            let tensor = &self.tensors[piece.tensor];
            tensor.reduction.encode(tensor.input(&piece), &mut wire[piece.bytes]);
        }
    }

    /// Stores the final values of the chunk, which are in `wire`.
    pub fn decode(&mut self, chunk: Chunk, wire: &[u8]) {
        let mut pieces = chunk.pieces();
        while let Some(piece) = pieces.next(self) {
            let tensor = &mut self.tensors[piece.tensor];
            let reduction = tensor.reduction;
            reduction.decode(&wire[piece.bytes.clone()], tensor.output(&piece));
        }
    }
}
