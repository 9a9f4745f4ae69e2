//! A small collective or a barrier on one host, in one hop and with no negotiation. Its caller waits at once.
//!
//! Each rank puts its values into the [slot gather](sync::slot_gather), behind a header that stands for its
//! call. If all ranks arrive soon and the headers are equal, each rank makes its result by itself. In every
//! other case no rank has a result, and each negotiates its call as usual. So joins, mismatches and stalls
//! have only the one implementation in the coordinator.
//!
//! A rank may arrive only while it has no other operation open. All earlier rounds of the name have then
//! ended on every rank, so the calls that meet in the slots are of the same round.

use std::sync::Arc;

use proto::{Descriptor, Digest, RankArgs};
use smallvec::SmallVec;
use sync::slot_gather::SlotGather;

use super::backoff::Backoff;
use crate::buffer::{Output, Regions};
use crate::collective::EvenCall;
use crate::transport::GatherSlots;

/// The digest of the descriptor, and for a ragged collective what else the ranks must have in common.
type Header = SmallVec<[u8; 64]>;

/// A call of all ranks of the job, whose tensors are in host memory.
pub(crate) struct UnnegotiatedCall<'a> {
    pub descriptor: &'a Arc<Descriptor>,
    pub digest: Digest,
    pub args: &'a RankArgs,
    pub tensors: &'a mut [Regions],
    /// Gets the results whose shapes differ from those of the tensors.
    pub outputs: Vec<Output>,
}

pub(super) struct UnnegotiatedPath {
    pub slot_gather: SlotGather<GatherSlots>,
    rank: usize,
    ranks: usize,
    scratch: Vec<u8>,
}

impl UnnegotiatedCall<'_> {
    /// Whether the ranks should try this path. All ranks whose descriptors are equal answer alike.
    #[inline]
    pub fn may_fit(descriptor: &Descriptor, ranks: usize) -> bool {
        EvenCall::least_bytes(descriptor, ranks)
            .is_some_and(|bytes| bytes <= GatherSlots::slot_bytes(ranks) - size_of::<Digest>())
    }
}

impl UnnegotiatedPath {
    pub fn new(slot_gather: SlotGather<GatherSlots>, rank: usize, ranks: usize) -> Self {
        Self { slot_gather, rank, ranks, scratch: Vec::new() }
    }

    /// If the tensors have their results, returns the call's size. If not, they are unchanged.
    pub fn run(&mut self, call: &mut UnnegotiatedCall<'_>, backoff: &Backoff) -> Option<usize> {
        let mut header = Header::from_slice(&call.digest);
        let even = EvenCall::new(call.descriptor, call.args, self.rank, self.ranks);
        even.iter().flat_map(EvenCall::extents).for_each(|it| header.extend(it.to_le_bytes()));
        let room = GatherSlots::slot_bytes(self.ranks).checked_sub(header.len());
        let Some(even) = even.filter(|it| Some(it.wire_bytes()) <= room) else {
            self.slot_gather.decline();
            return None;
        };
        let fill = |slot: &mut [u8]| {
            let (start, values) = slot.split_at_mut(header.len());
            start.copy_from_slice(&header);
            even.encode(call.tensors, values);
        };
        let mut fewest_missing = u32::MAX;
        let mut last_arrival = None;
        let keeps_waiting = |missing| {
            if missing < fewest_missing {
                fewest_missing = missing;
                last_arrival = None;
            }
            backoff.pause_in_slot_gather(&mut last_arrival, self.ranks)
        };
        let messages = self.slot_gather.run(fill, keeps_waiting)?;
        let values = messages.iter().map(|slot| slot.strip_prefix(&header[..]));
        let values: SmallVec<[_; 8]> = values.collect::<Option<_>>()?;
        call.outputs = even.finish(call.tensors, &values, &mut self.scratch);
        Some(even.bytes())
    }
}
