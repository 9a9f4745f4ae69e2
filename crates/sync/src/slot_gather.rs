//! A gather of short messages among all ranks of a host, in one hop, which any rank can give up.
//!
//! Each rank writes its message to a slot of its own, and *arrives* by adding 1 to a shared counter.
//! The gather is *committed* once all ranks have arrived, and every rank then reads all slots. Until
//! then a rank may *withdraw* by taking its 1 back. That is a compare-and-swap, which fails if the last
//! rank has arrived meanwhile. So a gather happens either for all ranks or for none.
//!
//! The counter is never reset: with `n` ranks, the `k`-th gather is committed when the counter
//! reaches `k * n`. Each rank has two slots, and changes sides after each commit. A rank therefore
//! rewrites a slot only after a further commit, for which all ranks must have finished reading it.
#![allow(unsafe_code)]

use crate::primitives::atomic::AtomicU32;
use crate::primitives::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// The memory that the ranks share, which starts out as zeros.
pub trait Slots {
    fn arrivals(&self) -> &AtomicU32;
    /// How often a rank has withdrawn or declined. This only keeps the others from waiting in vain.
    fn withdrawals(&self) -> &AtomicU32;

    /// # Safety
    ///
    /// Nothing may write to the slot for as long as the caller uses the result.
    unsafe fn read(&self, rank: usize, side: usize) -> &[u8];

    /// # Safety
    ///
    /// Nothing else may use the slot for as long as the caller uses the result.
    unsafe fn write(&mut self, rank: usize, side: usize) -> &mut [u8];
}

/// One rank's part in the gathers.
pub struct SlotGather<S> {
    slots: S,
    rank: usize,
    size: u32,
    /// The value of the counter at which the next gather is committed.
    goal: u32,
    side: usize,
    known_withdrawals: u32,
}

/// The messages of a committed gather.
pub struct Messages<'a, S>(&'a SlotGather<S>);

impl<S: Slots> SlotGather<S> {
    /// # Safety
    ///
    /// Each of the `size` ranks must have at most one `SlotGather` on these slots, and nothing else may
    /// use them.
    pub unsafe fn new(slots: S, rank: usize, size: usize) -> Self {
        let size = size as u32;
        Self { slots, rank, size, goal: size, side: 0, known_withdrawals: 0 }
    }

    /// Has `fill` write this rank's message, and waits for the other ranks. Returns `None` if this rank
    /// has withdrawn, because another rank did so or because `keeps_waiting` returned false. That
    /// function gets the number of ranks that are missing.
    pub fn run(
        &mut self,
        fill: impl FnOnce(&mut [u8]),
        mut keeps_waiting: impl FnMut(u32) -> bool,
    ) -> Option<Messages<'_, S>> {
        // SAFETY: the other ranks last read this slot before they arrived for the latest commit, which
        // this rank has acquired. They will read it again only after the next commit.
        fill(unsafe { self.slots.write(self.rank, self.side) });
        let arrivals = self.slots.arrivals();
        let mut count = arrivals.fetch_add(1, AcqRel).wrapping_add(1);
        // Quick ranks may already have arrived for the next gather, which takes the count past the goal.
        while let missing @ 1.. = self.goal.wrapping_sub(count).cast_signed() {
            let is_expected = self.slots.withdrawals().load(Relaxed) == self.known_withdrawals;
            if is_expected && keeps_waiting(missing.cast_unsigned()) {
                count = arrivals.load(Acquire);
                continue;
            }
            match arrivals.compare_exchange(count, count.wrapping_sub(1), AcqRel, Acquire) {
                Ok(_) => {
                    self.decline();
                    return None;
                }
                Err(newer) => count = newer,
            }
        }
        self.goal = self.goal.wrapping_add(self.size);
        self.side = 1 - self.side;
        Some(Messages(self))
    }

    /// Tells the other ranks not to wait for this one, until they call [`resume`](Self::resume).
    pub fn decline(&self) {
        self.slots.withdrawals().fetch_add(1, Relaxed);
    }

    /// Makes this rank wait in later gathers again, whoever has withdrawn so far.
    pub fn resume(&mut self) {
        self.known_withdrawals = self.slots.withdrawals().load(Relaxed);
    }
}

impl<'a, S: Slots> Messages<'a, S> {
    /// The whole slot of each rank, in rank order.
    pub fn iter(&self) -> impl Iterator<Item = &'a [u8]> + use<'a, S> {
        let SlotGather { slots, size, side, .. } = self.0;
        // SAFETY: each rank wrote this side before it arrived, and the commit has acquired that. No rank
        // writes it again before this rank has arrived once more, for which this borrow must have ended.
        (0..*size as usize).map(move |rank| unsafe { slots.read(rank, 1 - side) })
    }
}
