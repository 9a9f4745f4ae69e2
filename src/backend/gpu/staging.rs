//! How runs of elements pass through the fusion buffer.
//!
//! A *segment* is runs laid end to end. The buffer has a *slot* for each segment of a batch, and
//! each round takes one *window* of all segments through their slots. Most batches need one round.

use crate::device::work::Pass;

/// Runs start at multiples of this many elements, so that any type can be accessed in 16 bytes.
const GRANULE: usize = 16;

#[derive(Clone, Default)]
pub(super) struct Segment {
    /// Each run's place in the segment, its address, and its number of elements.
    runs: Vec<(usize, u64, usize)>,
    len: usize,
}

impl Segment {
    pub fn push(&mut self, address: u64, count: usize) {
        self.runs.push((self.len, address, count));
        self.len += count.next_multiple_of(GRANULE);
    }
}

#[derive(Clone, Copy)]
pub(super) struct FusionBuffer {
    pub address: u64,
    pub bytes: usize,
}

impl FusionBuffer {
    /// The same on all members, so that they cut a batch into the same rounds.
    pub fn bytes_for(fusion_threshold: usize, ranks: usize) -> usize {
        const WIDEST: usize = 16;
        let room_for_gaps = 1 << 20;
        (fusion_threshold.clamp(4 << 20, 256 << 20) + room_for_gaps).max(ranks * GRANULE * WIDEST)
    }

    /// The windows of segments whose elements have these sizes in the tensors and in the buffer.
    pub fn windows(
        self,
        segments: &[Segment],
        element_size: usize,
        wire_size: usize,
    ) -> impl Iterator<Item = Window> + use<> {
        let slot = self.bytes / wire_size / segments.len() / GRANULE * GRANULE;
        let longest = segments.iter().map(|segment| segment.len).max().unwrap_or(0);
        (0..longest).step_by(slot).map(move |start| Window {
            buffer: self.address,
            start,
            len: slot.min(longest - start),
            element_size,
            wire_size,
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Window {
    buffer: u64,
    start: usize,
    /// The elements in each slot.
    pub len: usize,
    element_size: usize,
    wire_size: usize,
}

impl Window {
    pub fn slot(self, slot: usize) -> u64 {
        self.buffer + (slot * self.len * self.wire_size) as u64
    }

    pub fn pack(self, pass: &mut Pass, segment: &Segment, slot: usize) {
        self.runs(segment, slot)
            .for_each(|(tensor, staged, count)| pass.add(tensor, staged, count));
    }

    pub fn unpack(self, pass: &mut Pass, segment: &Segment, slot: usize) {
        self.runs(segment, slot)
            .for_each(|(tensor, staged, count)| pass.add(staged, tensor, count));
    }

    /// What this window holds of each run: where in the tensor, where in the slot, and how much.
    fn runs(self, segment: &Segment, slot: usize) -> impl Iterator<Item = (u64, u64, usize)> {
        segment.runs.iter().filter_map(move |&(place, address, count)| {
            let (first, end) = (place.max(self.start), (place + count).min(self.start + self.len));
            (first < end).then(|| {
                let tensor = address + ((first - place) * self.element_size) as u64;
                let staged = self.slot(slot) + ((first - self.start) * self.wire_size) as u64;
                (tensor, staged, end - first)
            })
        })
    }
}
