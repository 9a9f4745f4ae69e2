//! A queue of slots in shared memory, with one sender and one receiver.
//!
//! Each slot has a state word, and belongs to one side at a time:
//!
//! ```text
//! FREE --send--> FULL --release--> FREE
//! FREE --lend--> FULL --give_back--> RETURNED --reclaim--> FREE
//! ```
//!
//! On the second path the sender *lends* the slot: the receiver writes its answer over the message and
//! gives the slot back. For a reduction that is two to three times as fast as a second queue, because
//! the cache lines are already on the receiver's core. The two sides share no counters, so a short
//! message costs only one cache line.
#![allow(unsafe_code)]

use crate::primitives::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::primitives::atomic::{AtomicU32, fence};

const FREE: u32 = 0;
const FULL: u32 = 1 << 30;
const RETURNED: u32 = 1 << 31;
/// The rest of the word is the length of the message.
const LENGTH: u32 = FULL - 1;

/// The memory of a queue, which starts out as zeros.
pub trait Slots {
    /// A power of two, at least 2.
    fn count(&self) -> usize;
    fn state(&self, slot: usize) -> &AtomicU32;

    /// Panics if a slot cannot hold `len` bytes.
    ///
    /// # Safety
    ///
    /// The slot must belong to the caller for as long as it uses the result.
    unsafe fn payload(&mut self, slot: usize, len: usize) -> &mut [u8];
}

pub struct Sender<S> {
    slots: S,
    next: usize,
    /// How many of the slots just before `next` are lent.
    lent: usize,
}

impl<S: Slots> Sender<S> {
    /// # Safety
    ///
    /// No other sender may ever use these slots.
    pub unsafe fn new(slots: S) -> Self {
        Self { slots, next: 0, lent: 0 }
    }

    pub fn has_room(&self) -> bool {
        self.slots.state(self.next).load(Acquire) == FREE
    }

    /// Has `fill` write a message of `len` bytes, unless the queue is full.
    pub fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if !self.has_room() {
            return false;
        }
        // SAFETY: a free slot is the sender's, and `has_room` acquired the receiver's last use.
        fill(unsafe { self.slots.payload(self.next, len) });
        self.slots.state(self.next).store(FULL | len as u32, Release);
        self.next = (self.next + 1) & (self.slots.count() - 1);
        true
    }

    /// Sends a message that the receiver will give back. `send` must not be used while any
    /// slot is lent.
    pub fn lend(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let sent = self.send(len, fill);
        self.lent += usize::from(sent);
        sent
    }

    pub fn has_lent(&self) -> bool {
        self.lent > 0
    }

    /// Has `read` take the answer in the oldest lent slot, if it is back.
    pub fn reclaim(&mut self, read: impl FnOnce(&[u8])) -> bool {
        if !self.has_lent() {
            return false;
        }
        let slot = self.next.wrapping_sub(self.lent) & (self.slots.count() - 1);
        let state = self.slots.state(slot).load(Acquire);
        if state & RETURNED == 0 {
            return false;
        }
        // SAFETY: a returned slot is the sender's, and the load acquired the receiver's writes.
        read(unsafe { self.slots.payload(slot, (state & LENGTH) as usize) });
        self.slots.state(slot).store(FREE, Relaxed);
        self.lent -= 1;
        true
    }
}

pub struct Receiver<S> {
    slots: S,
    next: usize,
    /// The length of the message in slot `next`, once it has been seen.
    held: Option<u32>,
}

impl<S: Slots> Receiver<S> {
    /// # Safety
    ///
    /// No other receiver may ever use these slots.
    pub unsafe fn new(slots: S) -> Self {
        Self { slots, next: 0, held: None }
    }

    /// The oldest message. It stays there until it is released or given back.
    pub fn peek(&mut self) -> Option<&mut [u8]> {
        if self.held.is_none() {
            let state = self.slots.state(self.next).load(Acquire);
            self.held = (state & FULL != 0).then_some(state & LENGTH);
        }
        // SAFETY: a full slot is the receiver's until `finish`, which needs this borrow to have
        // ended. The load acquired the sender's writes.
        self.held.map(|len| unsafe { self.slots.payload(self.next, len as usize) })
    }

    /// Frees the message that `peek` showed. Returns whether the sender may be waiting for room.
    pub fn release(&mut self) -> bool {
        let previous = self.next.wrapping_sub(1) & (self.slots.count() - 1);
        self.finish(|_| FREE);
        // A sender that waits for this slot has filled the one before it. Either the load sees
        // that, or the sender, which has a fence of its own before it sleeps, sees this slot free.
        fence(SeqCst);
        self.slots.state(previous).load(Relaxed) != FREE
    }

    /// Returns the lent message that `peek` showed, with whatever was written over it.
    pub fn give_back(&mut self) {
        self.finish(|len| RETURNED | len);
    }

    fn finish(&mut self, state: impl FnOnce(u32) -> u32) {
        let len = self.held.take().expect("only a message that was seen can be finished");
        self.slots.state(self.next).store(state(len), Release);
        self.next = (self.next + 1) & (self.slots.count() - 1);
    }
}
