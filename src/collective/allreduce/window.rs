//! The unit of work of the two-level allreduce.
//!
//! A rail has one segment for each host. A *window* is the next chunk of each of those segments,
//! laid out one after the other.

use std::ops::Range;

use super::partition::{Cursor, Data, Partition, Piece, Tensor};

/// Pieces start at multiples of the widest wire type, so that the end of a slot never splits a
/// value.
const ALIGNMENT: usize = 16;

pub(super) struct Window {
    /// The `bytes` of these pieces count from the start of the window.
    pieces: Vec<Piece>,
    /// Host `i` owns the pieces `bounds[i]..bounds[i + 1]`.
    pub bounds: Vec<usize>,
    /// The size in bytes, with the padding between the pieces.
    pub len: usize,
}

impl Window {
    /// Takes a chunk of up to `chunk_bytes` at each cursor. There is one cursor for each host.
    pub fn take(partition: &Partition<'_, '_>, cursors: &mut [Cursor], chunk_bytes: usize) -> Self {
        let mut window = Self { pieces: Vec::new(), bounds: vec![0], len: 0 };
        for cursor in cursors {
            let mut pieces = partition.take_chunk(cursor, chunk_bytes).pieces();
            while let Some(piece) = pieces.next(partition) {
                let start = window.len.next_multiple_of(ALIGNMENT);
                window.len = start + piece.bytes.len();
                window.pieces.push(Piece { bytes: start..window.len, ..piece });
            }
            window.bounds.push(window.pieces.len());
        }
        window
    }

    /// The bytes from `start` on that fit into one slot. The range is empty at the window's end.
    pub fn slot(&self, start: usize, capacity: usize) -> Range<usize> {
        start..self.len.min(start + capacity)
    }

    /// The pieces that lie in `slot`, cut off at its ends. Their `bytes` count from the slot's
    /// start.
    pub fn pieces_in(&self, slot: Range<usize>) -> impl Iterator<Item = Piece> {
        let first = self.pieces.partition_point(|piece| piece.bytes.end <= slot.start);
        let pieces = self.pieces[first..].iter();
        pieces.take_while(move |piece| piece.bytes.start < slot.end).map(move |piece| {
            let (start, end) = (piece.bytes.start.max(slot.start), piece.bytes.end.min(slot.end));
            let wire_size = piece.bytes.len() / piece.elements.len();
            let element = |byte| piece.elements.start + (byte - piece.bytes.start) / wire_size;
            Piece {
                tensor: piece.tensor,
                elements: element(start)..element(end),
                bytes: start - slot.start..end - slot.start,
            }
        })
    }

    /// Presents each piece as a tensor of its own, whose data is the piece's wire values in
    /// `stage`.
    pub fn staged<'a>(
        &self,
        partition: &Partition<'_, '_>,
        mut stage: &'a mut [u8],
    ) -> Vec<Tensor<'a>> {
        let mut passed = 0;
        let tensor = |Piece { tensor, bytes, .. }: &Piece| {
            let skipped = std::mem::replace(&mut passed, bytes.end);
            let padded =
                stage.split_off_mut(..bytes.end - skipped).expect("the stage holds the window");
            let data = Data::InPlace(&mut padded[bytes.start - skipped..]);
            Tensor { reduction: partition.tensors[*tensor].reduction.on_wire(), data }
        };
        self.pieces.iter().map(tensor).collect()
    }
}
