//! The bytes that have arrived at one end of a stream, until its reader takes them. They may arrive
//! in any order, and more than once.

use std::collections::BTreeMap;

#[derive(Default)]
pub(crate) struct Incoming {
    /// The reader has taken everything before this position.
    pub taken: u64,
    /// Everything before this position has arrived.
    pub received: u64,
    /// The bytes that wait, by their position. No two pieces overlap. The reader may have taken the
    /// start of the first one.
    pieces: BTreeMap<u64, Vec<u8>>,
}

impl Incoming {
    /// Whether bytes at `offset` may go straight to the reader, and then be [skipped](Self::skip).
    pub fn is_next(&self, offset: u64) -> bool {
        offset == self.taken && self.pieces.is_empty()
    }

    pub fn skip(&mut self, count: usize) {
        self.taken += count as u64;
        self.received = self.taken;
    }

    /// Keeps those of the bytes that have not arrived before.
    pub fn insert(&mut self, offset: u64, mut bytes: Vec<u8>) {
        let end = offset + bytes.len() as u64;
        let mut start = self.next_gap(offset.max(self.received));
        while start < end {
            let stop = self.pieces.range(start..end).next().map_or(end, |(&next, _)| next);
            let piece = if (start, stop) == (offset, end) {
                std::mem::take(&mut bytes)
            } else {
                bytes[(start - offset) as usize..(stop - offset) as usize].to_vec()
            };
            self.pieces.insert(start, piece);
            start = self.next_gap(stop);
        }
        self.received = self.next_gap(self.received);
    }

    /// Moves the next bytes to `out`, and returns their number.
    pub fn take(&mut self, out: &mut [u8]) -> usize {
        let mut count = 0;
        while count < out.len()
            && let Some(first) = self.pieces.first_entry().filter(|it| *it.key() <= self.taken)
        {
            let rest = &first.get()[(self.taken - first.key()) as usize..];
            let length = rest.len().min(out.len() - count);
            out[count..][..length].copy_from_slice(&rest[..length]);
            count += length;
            self.taken += length as u64;
            if length == rest.len() {
                first.remove();
            }
        }
        count
    }

    /// The first position from `position` on that no piece holds.
    fn next_gap(&self, mut position: u64) -> u64 {
        while let Some((start, piece)) = self.pieces.range(..=position).next_back()
            && start + piece.len() as u64 > position
        {
            position = start + piece.len() as u64;
        }
        position
    }
}
