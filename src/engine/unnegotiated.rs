//! A small blocking allreduce on one host, in one hop and with no negotiation.
//!
//! Each rank puts its values into the [slot gather](sync::slot_gather), behind a digest of its call. If all
//! ranks arrive soon and the digests are equal, each rank reduces all values by itself. In every other
//! case no rank has a result, and each negotiates its call as usual. So joins, mismatches and stalls
//! have only the one implementation in the coordinator.
//!
//! A rank may arrive only while it has no other operation open. All earlier rounds of the name have then
//! ended on every rank, so the calls that meet in the slots are of the same round.

use std::sync::Arc;

use proto::Descriptor;
use smallvec::SmallVec;
use sync::slot_gather::SlotGather;

use super::backoff::Backoff;
use crate::buffer::Regions;
use crate::collective::AllValues;
use crate::transport::GatherSlots;

/// The bytes at the start of a slot that hold the digest.
const HEADER: usize = 16;

/// A call on the whole job that is small enough for the slot gather.
pub(crate) struct UnnegotiatedCall<'a> {
    pub descriptor: &'a Arc<Descriptor>,
    pub digest: [u8; HEADER],
    pub allreduce: AllValues<'a>,
    pub tensors: &'a mut [Regions],
}

impl UnnegotiatedCall<'_> {
    /// Whether the values fit into a slot, in a job of so many ranks.
    pub fn fits(allreduce: AllValues<'_>, ranks: usize) -> bool {
        allreduce.wire_bytes() <= GatherSlots::slot_bytes(ranks) - HEADER
    }
}

pub(super) struct UnnegotiatedPath {
    pub slot_gather: SlotGather<GatherSlots>,
    ranks: usize,
    scratch: Vec<u8>,
}

impl UnnegotiatedPath {
    pub fn new(slot_gather: SlotGather<GatherSlots>, ranks: usize) -> Self {
        Self { slot_gather, ranks, scratch: Vec::new() }
    }

    /// Returns whether the tensors have their results. If not, they are unchanged.
    pub fn run(&mut self, call: &mut UnnegotiatedCall<'_>, backoff: &Backoff) -> bool {
        let fill = |slot: &mut [u8]| {
            slot[..HEADER].copy_from_slice(&call.digest);
            call.allreduce.encode(call.tensors, &mut slot[HEADER..]);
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
        let Some(messages) = self.slot_gather.run(fill, keeps_waiting) else { return false };
        let values = messages.iter().map(|slot| slot.strip_prefix(&call.digest));
        let Some(values) = values.collect::<Option<SmallVec<[_; 8]>>>() else { return false };
        call.allreduce.reduce_within_host(call.tensors, &values, &mut self.scratch);
        true
    }
}
