//! The memory that the members of one host share. It holds, in this order:
//!
//! 1. a [`Status`] for each member,
//! 2. a control queue in each direction between the leader (index 0) and each other member,
//! 3. a data queue for each ordered pair of ranks,
//! 4. the two counters of the [slot gather](sync::slot_gather), and two slots for each rank.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use foldhash::HashSet;
use parking_lot::Mutex;
use sync::slot_gather;
use sync::slot_queue::{Receiver, Sender, Slots};

use crate::config::small_allreduce::SLOT_GATHER_BYTES;
use crate::sys::Mapping;

/// The size of two cache lines, because processors fetch them in pairs.
const LINE: usize = 128;
/// Where a short message lies in its slot: in the same cache line as the slot's state word. A
/// longer message starts at the offset `LINE`.
const INLINE: std::ops::Range<usize> = 8..64;
const CONTROL: Geometry = Geometry { slots: 64, capacity: 1024 };
const DATA_SLOTS: usize = 4;
/// How many bytes all data queues of one rank may hold. With more ranks, the slots get smaller.
const DATA_BYTES: usize = 8 << 20;

/// The number of slots in a queue, and the bytes that each slot can hold.
#[derive(Clone, Copy)]
struct Geometry {
    slots: usize,
    capacity: usize,
}

impl Geometry {
    fn data(ranks: usize) -> Self {
        let share = DATA_BYTES / (2 * ranks * DATA_SLOTS);
        Self { slots: DATA_SLOTS, capacity: 1 << share.clamp(1 << 10, 64 << 10).ilog2() }
    }

    fn stride(self) -> usize {
        LINE + self.capacity
    }

    fn bytes(self) -> usize {
        self.slots * self.stride()
    }
}

/// What a member publishes to the other members of its host.
#[repr(C)]
pub(super) struct Status {
    pub sleep_flag: AtomicU32,
    /// One more than the processor on which the member's calling thread last waited. 0 is unknown.
    pub processor: AtomicU32,
}

pub(crate) struct Segment {
    mapping: Mapping,
    members: usize,
    ranks: usize,
    /// The queue ends that have been handed out: the queue's offset, and whether it is the sender.
    taken: Mutex<HashSet<(usize, bool)>>,
}

/// This member's ends of the two queues between it and a neighbour.
pub(crate) struct Duplex {
    pub(super) sender: Sender<Queue>,
    pub(super) receiver: Receiver<Queue>,
    /// The length of the longest message.
    pub capacity: usize,
}

impl Segment {
    pub fn create_file(members: usize, ranks: usize) -> io::Result<OwnedFd> {
        Mapping::create_file(Self::len(members, ranks))
    }

    /// Maps `file`. A member with no neighbours has no file, and gets private memory.
    ///
    /// Each member must map the file once, and take only its own queue ends and those of its ranks.
    pub fn map(file: Option<&OwnedFd>, members: usize, ranks: usize) -> io::Result<Self> {
        let len = Self::len(members, ranks);
        let mapping =
            file.map_or_else(|| Mapping::private(len), |file| Mapping::shared(file, len))?;
        Ok(Self { mapping, members, ranks, taken: Mutex::default() })
    }

    fn len(members: usize, ranks: usize) -> usize {
        Self::gather_start(members, ranks) + LINE + 2 * ranks * GatherSlots::slot_bytes(ranks)
    }

    fn gather_start(members: usize, ranks: usize) -> usize {
        Self::data_start(members) + ranks * ranks * Geometry::data(ranks).bytes()
    }

    fn data_start(members: usize) -> usize {
        members * (LINE + 2 * CONTROL.bytes())
    }

    pub(super) fn members(&self) -> usize {
        self.members
    }

    pub(super) fn status(&self, member: usize) -> &Status {
        assert!(member < self.members);
        // SAFETY: the status is aligned, lives as long as the mapping, and consists of atomics.
        unsafe { self.mapping.at(member * LINE, size_of::<Status>()).cast().as_ref() }
    }

    /// Takes this member's ends of its control queues with `peer`. Both are indices among the
    /// host's members, and one of them must be the leader.
    pub fn control(self: &Arc<Self>, me: usize, peer: usize) -> Duplex {
        assert!(me.min(peer) == 0 && me.max(peer) < self.members);
        let offset = |from: usize| {
            let direction = if from == 0 { 1 } else { 0 };
            self.members * LINE + (2 * me.max(peer) + direction) * CONTROL.bytes()
        };
        self.duplex(CONTROL, offset(me), offset(peer))
    }

    /// Takes a rank's ends of its data queues with `peer`. Both are indices among the host's ranks.
    pub fn data(self: &Arc<Self>, me: usize, peer: usize) -> Duplex {
        assert!(me.max(peer) < self.ranks);
        let geometry = Geometry::data(self.ranks);
        let offset =
            |from, to| Self::data_start(self.members) + (from * self.ranks + to) * geometry.bytes();
        self.duplex(geometry, offset(me, peer), offset(peer, me))
    }

    /// Takes a rank's part in the slot gather. `me` is an index among the host's ranks.
    pub fn slot_gather(self: &Arc<Self>, me: usize) -> slot_gather::SlotGather<GatherSlots> {
        let start = Self::gather_start(self.members, self.ranks);
        assert!(me < self.ranks && self.taken.lock().insert((start + me, true)));
        let slot_bytes = GatherSlots::slot_bytes(self.ranks);
        let slots = GatherSlots { segment: self.clone(), start, slot_bytes };
        // SAFETY: this mapping hands out each part once, and other members take only their own.
        unsafe { slot_gather::SlotGather::new(slots, me, self.ranks) }
    }

    /// `outgoing` and `incoming` are the offsets of the two queues.
    fn duplex(self: &Arc<Self>, geometry: Geometry, outgoing: usize, incoming: usize) -> Duplex {
        assert!(outgoing != incoming, "nothing has a link to itself");
        let mut taken = self.taken.lock();
        let is_new = taken.insert((outgoing, true)) && taken.insert((incoming, false));
        assert!(is_new, "a queue has one sender and one receiver");
        let queue = |offset| {
            let start = self.mapping.at(offset, geometry.bytes());
            Queue { start, geometry, _segment: self.clone() }
        };
        // SAFETY: this mapping hands out each end once, and other members take only their own.
        let (sender, receiver) =
            unsafe { (Sender::new(queue(outgoing)), Receiver::new(queue(incoming))) };
        Duplex { sender, receiver, capacity: geometry.capacity }
    }
}

/// The memory of one queue.
pub(super) struct Queue {
    start: NonNull<u8>,
    geometry: Geometry,
    _segment: Arc<Segment>,
}

// SAFETY: the memory belongs to no thread, and `_segment` keeps it mapped.
unsafe impl Send for Queue {}

impl Queue {
    fn slot(&self, slot: usize) -> NonNull<u8> {
        assert!(slot < self.geometry.slots);
        // SAFETY: `start` points to `geometry.bytes()` bytes, and the slot lies within them.
        unsafe { self.start.add(slot * self.geometry.stride()) }
    }
}

impl Slots for Queue {
    fn count(&self) -> usize {
        self.geometry.slots
    }

    fn state(&self, slot: usize) -> &AtomicU32 {
        // SAFETY: a slot starts on a cache line with its state word, which is only used atomically.
        unsafe { self.slot(slot).cast().as_ref() }
    }

    unsafe fn payload(&mut self, slot: usize, len: usize) -> &mut [u8] {
        assert!(len <= self.geometry.capacity, "a message is longer than its slot");
        let offset = if len <= INLINE.len() { INLINE.start } else { LINE };
        // SAFETY: the range lies in the slot, after its state word, and the caller owns the slot.
        unsafe { NonNull::slice_from_raw_parts(self.slot(slot).add(offset), len).as_mut() }
    }
}

/// The memory of the slot gather.
pub(crate) struct GatherSlots {
    segment: Arc<Segment>,
    start: usize,
    slot_bytes: usize,
}

impl GatherSlots {
    /// The size of a slot on a host with so many ranks. It has a line to spare for a header.
    pub fn slot_bytes(ranks: usize) -> usize {
        LINE + SLOT_GATHER_BYTES / (ranks - 1).max(1) / LINE * LINE
    }

    fn counter(&self, index: usize) -> &AtomicU32 {
        let size = size_of::<AtomicU32>();
        // SAFETY: the counter is aligned, lives as long as the mapping, and is only used atomically.
        unsafe { self.segment.mapping.at(self.start + index * size, size).cast().as_ref() }
    }

    fn slot(&self, rank: usize, side: usize) -> NonNull<[u8]> {
        let offset = self.start + LINE + (2 * rank + side) * self.slot_bytes;
        let start = self.segment.mapping.at(offset, self.slot_bytes);
        NonNull::slice_from_raw_parts(start, self.slot_bytes)
    }
}

impl slot_gather::Slots for GatherSlots {
    fn arrivals(&self) -> &AtomicU32 {
        self.counter(0)
    }

    fn withdrawals(&self) -> &AtomicU32 {
        self.counter(1)
    }

    unsafe fn read(&self, rank: usize, side: usize) -> &[u8] {
        // SAFETY: the slot lies in the mapping, and the caller says that nothing writes to it.
        unsafe { self.slot(rank, side).as_ref() }
    }

    unsafe fn write(&mut self, rank: usize, side: usize) -> &mut [u8] {
        // SAFETY: the slot lies in the mapping, and the caller says that nothing else uses it.
        unsafe { self.slot(rank, side).as_mut() }
    }
}
