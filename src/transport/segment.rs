//! The memory that the members of one host share, and what lies where in it.
//!
//! It holds a [`Status`] for each member, a control queue each way between the leader (index 0) and
//! each other member, and a data queue for each ordered pair of ranks.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use foldhash::HashSet;
use parking_lot::Mutex;

use super::queue::{Receiver, Sender, Slots};
use crate::linux::Mapping;

/// Two cache lines, since processors fetch them in pairs.
const LINE: usize = 128;
/// A message this short follows its slot's state word in one cache line. Longer ones are aligned.
const INLINE: std::ops::Range<usize> = 8..64;
const CONTROL: Geometry = Geometry { slots: 64, capacity: 1024 };
const DATA_SLOTS: usize = 4;
/// What one rank's data queues may hold together. Slots shrink to keep within it.
const DATA_BYTES: usize = 8 << 20;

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

/// What a member shows its neighbours.
#[repr(C)]
pub(super) struct Status {
    pub doorbell: AtomicU32,
    /// One more than the processor on which its caller last waited, or 0.
    pub processor: AtomicU32,
}

pub(crate) struct Segment {
    mapping: Mapping,
    members: usize,
    ranks: usize,
    /// The offsets of the queues whose ends have been handed out, with which end.
    taken: Mutex<HashSet<(usize, bool)>>,
}

/// This member's ends of the two queues between it and a neighbour.
pub(super) struct Duplex {
    pub sender: Sender<Queue>,
    pub receiver: Receiver<Queue>,
    /// The longest message.
    pub capacity: usize,
}

impl Segment {
    pub fn create_file(members: usize, ranks: usize) -> io::Result<OwnedFd> {
        Mapping::create_file(Self::len(members, ranks))
    }

    /// Each member maps the file once, and uses only its own queue ends and those of its ranks.
    pub fn map(file: impl AsFd, members: usize, ranks: usize) -> io::Result<Self> {
        let mapping = Mapping::shared(file, Self::len(members, ranks))?;
        Ok(Self { mapping, members, ranks, taken: Mutex::default() })
    }

    /// For a member without neighbours.
    pub fn alone(ranks: usize) -> io::Result<Self> {
        let mapping = Mapping::private(Self::len(1, ranks))?;
        Ok(Self { mapping, members: 1, ranks, taken: Mutex::default() })
    }

    fn len(members: usize, ranks: usize) -> usize {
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
        // SAFETY: it is aligned, lives as long as the mapping, and consists of atomics.
        unsafe { self.mapping.at(member * LINE, size_of::<Status>()).cast().as_ref() }
    }

    /// One of `me` and `peer` is the leader.
    pub(super) fn control(self: &Arc<Self>, me: usize, peer: usize) -> Duplex {
        assert!(me.min(peer) == 0 && me.max(peer) < self.members);
        let offset = |from: usize| {
            self.members * LINE + (2 * me.max(peer) + usize::from(from == 0)) * CONTROL.bytes()
        };
        self.duplex(me, peer, CONTROL, [offset(me), offset(peer)])
    }

    /// `me` and `peer` count the host's ranks, not its members.
    pub(super) fn data(self: &Arc<Self>, me: usize, peer: usize) -> Duplex {
        assert!(me.max(peer) < self.ranks);
        let geometry = Geometry::data(self.ranks);
        let offset =
            |from, to| Self::data_start(self.members) + (from * self.ranks + to) * geometry.bytes();
        self.duplex(me, peer, geometry, [offset(me, peer), offset(peer, me)])
    }

    fn duplex(
        self: &Arc<Self>,
        me: usize,
        peer: usize,
        geometry: Geometry,
        [outward, inward]: [usize; 2],
    ) -> Duplex {
        assert!(me != peer);
        let mut taken = self.taken.lock();
        assert!(
            taken.insert((outward, true)) && taken.insert((inward, false)),
            "a queue has one end of each kind"
        );
        let queue = |offset| Queue {
            start: self.mapping.at(offset, geometry.bytes()),
            geometry,
            _segment: self.clone(),
        };
        // SAFETY: this mapping hands out each end once, and other members take only their own.
        let (sender, receiver) =
            unsafe { (Sender::new(queue(outward)), Receiver::new(queue(inward))) };
        Duplex { sender, receiver, capacity: geometry.capacity }
    }
}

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
        // SAFETY: `start` points to `geometry.bytes()` bytes, which is this many strides and more.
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
