//! Lays out the staged tensors of a batch in the fusion buffer.
//!
//! A *run* is a contiguous range of a tensor's elements, and a *segment* is a list of runs that are laid
//! end to end. An allreduce, reduce or broadcast has one segment. An allgather, a reducescatter or a
//! bitwise reduction has one for each rank. The buffer is divided into *slots* of equal size, one for
//! each segment.
//!
//! A segment may be longer than its slot, so the segments pass through the buffer one *window* at a
//! time. For example, with slots of 1,000 elements, the second window is elements 1,000 to 1,999 of
//! every segment. Most batches fit into one window.

use crate::cuda::device::kernel_args::Pass;

/// Each run starts at a multiple of this many elements, so that kernels can use aligned 16-byte accesses
/// whatever the element type.
const ALIGNMENT: usize = 16;

#[derive(Clone, Default)]
pub(super) struct Segment {
    /// Each run's offset in the segment, its address, and its number of elements.
    runs: Vec<(usize, u64, usize)>,
    len: usize,
}

impl Segment {
    pub fn push(&mut self, address: u64, count: usize) {
        self.runs.push((self.len, address, count));
        self.skip(count);
    }

    /// Leaves the room that a run of `count` elements would take.
    pub fn skip(&mut self, count: usize) {
        self.len += count.next_multiple_of(ALIGNMENT);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct FusionBuffer {
    pub address: u64,
    pub bytes: usize,
}

impl FusionBuffer {
    /// The size of the buffer. It must be the same on all members, so that they all cut a batch into
    /// the same windows. Each rank's slot has room for at least one aligned run of the widest format.
    pub fn bytes_for(fusion_threshold: usize, ranks: usize) -> usize {
        const WIDEST_FORMAT: usize = 16;
        let room_for_gaps = 1 << 20;
        (fusion_threshold.clamp(4 << 20, 256 << 20) + room_for_gaps)
            .max(ranks * ALIGNMENT * WIDEST_FORMAT)
    }

    /// An element takes `element_size` bytes in a tensor, and `wire_size` bytes in the buffer.
    pub(super) fn windows(
        self,
        segments: &[Segment],
        element_size: usize,
        wire_size: usize,
    ) -> impl Iterator<Item = Window> + use<> {
        let slot = self.bytes / wire_size / segments.len() / ALIGNMENT * ALIGNMENT;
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
    /// The offset in each segment at which the window begins.
    start: usize,
    /// The number of elements in each slot.
    pub len: usize,
    element_size: usize,
    wire_size: usize,
}

impl Window {
    /// The address of a slot.
    pub fn slot(self, slot: usize) -> u64 {
        self.buffer + (slot * self.len * self.wire_size) as u64
    }

    /// Makes `pass` copy this window of `segment` from the tensors into a slot.
    pub fn pack(self, pass: &mut Pass, segment: &Segment, slot: usize) {
        self.runs(segment, slot).for_each(|(tensor, staged, len)| pass.add(tensor, staged, len));
    }

    /// Makes `pass` copy this window of `segment` from a slot into the tensors.
    pub fn unpack(self, pass: &mut Pass, segment: &Segment, slot: usize) {
        self.runs(segment, slot).for_each(|(tensor, staged, len)| pass.add(staged, tensor, len));
    }

    /// For the part of each run that is in this window: its address in the tensor, its address in the
    /// slot, and its number of elements.
    fn runs(self, segment: &Segment, slot: usize) -> impl Iterator<Item = (u64, u64, usize)> {
        segment.runs.iter().filter_map(move |&(offset, address, count)| {
            let first = offset.max(self.start);
            let end = (offset + count).min(self.start + self.len);
            (first < end).then(|| {
                let tensor = address + ((first - offset) * self.element_size) as u64;
                let staged = self.slot(slot) + ((first - self.start) * self.wire_size) as u64;
                (tensor, staged, end - first)
            })
        })
    }
}
