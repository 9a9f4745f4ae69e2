//! What one rail of a two-level allreduce handles at a time: a chunk of each of its segments.

use std::ops::Range;

use super::partition::{Cursor, Data, Partition, Piece, Tensor};

/// Pieces start at multiples of the widest wire type, so no slot's end splits a value.
const ALIGNMENT: usize = 16;

pub(super) struct Window {
    /// Their bytes are counted from the start of the window.
    pieces: Vec<Piece>,
    /// Where each host's pieces start, and where the last one's end.
    pub bounds: Vec<usize>,
    pub len: usize,
}

impl Window {
    /// Takes up to `chunk_bytes` at each cursor, of which there is one for each host.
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

    /// The bytes of the slot that starts at `start`. Empty at the end of the window.
    pub fn slot(&self, start: usize, capacity: usize) -> Range<usize> {
        start..self.len.min(start + capacity)
    }

    /// The parts of the pieces that lie in `slot`, with their bytes counted from its start.
    pub fn parts(&self, slot: Range<usize>) -> impl Iterator<Item = Piece> {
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

    /// Each piece as a tensor of the wire values that `stage` holds for it.
    pub fn staged<'a>(
        &self,
        partition: &Partition<'_, '_>,
        mut stage: &'a mut [u8],
    ) -> Vec<Tensor<'a>> {
        let mut passed = 0;
        let tensor = |Piece { tensor, bytes, .. }: &Piece| {
            let skipped = std::mem::replace(&mut passed, bytes.end);
            let padded = stage.split_off_mut(..bytes.end - skipped).expect("the stage is as long");
            let data = Data::InPlace(&mut padded[bytes.start - skipped..]);
            Tensor { reduction: partition.tensors[*tensor].reduction.on_wire(), data }
        };
        self.pieces.iter().map(tensor).collect()
    }
}
