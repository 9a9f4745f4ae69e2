//! The flight recorder, in which a rank always keeps its last operations.

use std::collections::VecDeque;
use std::iter::repeat_n;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use proto::Descriptor;

/// Enough for a few steps of a model with some hundred tensors.
const CAPACITY: usize = 1024;
/// Repeats of an operation share an entry, which is cheaper. They are limited so that an entry does not
/// reach far into the past.
const LONGEST_RUN: usize = 32;

/// An operation or a bucket that has come `count` times in a row, with the times of its first and its
/// last decision.
struct Entry {
    descriptor: Arc<Descriptor>,
    count: usize,
    first: Instant,
    last: Instant,
}

/// The newest entry comes last.
#[derive(Default)]
pub(super) struct FlightRecorder(VecDeque<Entry>);

impl FlightRecorder {
    #[inline]
    pub fn record(&mut self, descriptor: &Arc<Descriptor>, at: Instant) {
        match self.0.back_mut() {
            Some(entry)
                if Arc::ptr_eq(&entry.descriptor, descriptor) && entry.count < LONGEST_RUN =>
            {
                entry.count += 1;
                entry.last = at;
            }
            _ => {
                if self.0.len() == CAPACITY {
                    self.0.pop_front();
                }
                self.0.push_back(Entry {
                    descriptor: descriptor.clone(),
                    count: 1,
                    first: at,
                    last: at,
                });
            }
        }
    }

    /// The titles of the last `count` operations, oldest first.
    pub fn last(&self, count: usize) -> Vec<String> {
        let entries = self.0.iter().rev().flat_map(|it| repeat_n(&it.descriptor, it.count));
        let newest_first = entries.flat_map(|it| calls_of(it).rev()).map(|call| call.title());
        let mut titles: Vec<_> = newest_first.take(count).collect();
        titles.reverse();
        titles
    }

    /// The length of a training step: the time after which most operations have come again, since `start`.
    ///
    /// Taking the median leaves out both a loss that is reduced in every hundredth step, and equal
    /// buckets of which a step has several.
    pub fn step(&self, start: Instant) -> Option<Duration> {
        let mut uses = HashMap::<_, (Instant, Instant, u32)>::default();
        for entry in self.0.iter().filter(|entry| entry.last >= start) {
            let first_call = calls_of(&entry.descriptor).next().expect("a bucket has calls");
            let key = (entry.descriptor.key.set, first_call.title());
            let (_, last, count) = uses.entry(key).or_insert((entry.first, entry.last, 0));
            *last = entry.last;
            *count += entry.count as u32;
        }
        let repeated = uses.values().filter(|(.., count)| *count > 1);
        let mut periods: Vec<_> =
            repeated.map(|&(first, last, count)| (last - first) / (count - 1)).collect();
        periods.sort_unstable();
        periods.get(periods.len().saturating_sub(1) / 2).copied()
    }
}

/// The calls of a bucket, or else the operation itself.
fn calls_of(descriptor: &Descriptor) -> impl DoubleEndedIterator<Item = &Descriptor> {
    let bucket = descriptor.bucket();
    let planned = bucket.into_iter().flat_map(|it| it.items()).map(|item| &*item.descriptor);
    planned.chain(bucket.is_none().then_some(descriptor))
}
