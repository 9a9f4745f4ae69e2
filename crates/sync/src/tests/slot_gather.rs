use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use super::atomic::AtomicU32;
use super::model;
use crate::slot_gather::{SlotGather, Slots};

struct Shared {
    counters: [AtomicU32; 2],
    slots: Vec<[UnsafeCell<[u8; 1]>; 2]>,
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Shared {}

impl Slots for Arc<Shared> {
    fn arrivals(&self) -> &AtomicU32 {
        &self.counters[0]
    }

    fn withdrawals(&self) -> &AtomicU32 {
        &self.counters[1]
    }

    unsafe fn read(&self, rank: usize, side: usize) -> &[u8] {
        // SAFETY: loom fails the test if this races with a write.
        self.slots[rank][side].with(|slot| unsafe { &*slot })
    }

    unsafe fn write(&mut self, rank: usize, side: usize) -> &mut [u8] {
        // SAFETY: loom fails the test if this races with any access.
        self.slots[rank][side].with_mut(|slot| unsafe { &mut *slot })
    }
}

/// Each rank makes so many attempts, and withdraws from each after one more look at the counter.
fn all_ranks_commit_the_same_messages(size: usize, attempts: u8, preemptions: usize) {
    let most_commits = Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let seen = most_commits.clone();
    model(preemptions, move || {
        let slots = (0..size).map(|_| [(); 2].map(|()| UnsafeCell::new([0]))).collect();
        let shared = Arc::new(Shared { counters: [0; 2].map(AtomicU32::new), slots });
        let rank = |rank: usize| {
            // SAFETY: each rank has one.
            let mut gather = unsafe { SlotGather::new(shared.clone(), rank, size) };
            move || {
                let mut commits: Vec<Vec<u8>> = Vec::new();
                for attempt in 1..=attempts {
                    let mut is_first = true;
                    let fill = |slot: &mut [u8]| slot[0] = attempt;
                    if let Some(messages) = gather.run(fill, |_| std::mem::take(&mut is_first)) {
                        commits.push(messages.iter().map(|slot| slot[0]).collect());
                        assert_eq!(commits[commits.len() - 1][rank], attempt);
                    }
                }
                commits
            }
        };
        let others: Vec<_> = (1..size).map(|other| thread::spawn(rank(other))).collect();
        let commits = rank(0)();
        others.into_iter().for_each(|other| assert_eq!(other.join().unwrap(), commits));
        seen.fetch_max(commits.len(), std::sync::atomic::Ordering::Relaxed);
    });
    assert_eq!(most_commits.load(std::sync::atomic::Ordering::Relaxed), attempts.into());
}

#[test]
fn a_slot_is_not_rewritten_while_a_slower_rank_reads_it() {
    all_ranks_commit_the_same_messages(2, 3, 3);
}

#[test]
fn a_withdrawal_that_races_with_the_last_arrival_counts_for_all_or_none() {
    all_ranks_commit_the_same_messages(3, 1, 3);
}
