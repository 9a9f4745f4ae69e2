//! Operations that wait for a decision, by their keys or in their buckets.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::iter::once;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use proto::{Bucket, Descriptor, Item, Key, Name};

use super::Operation;

/// An operation that has been submitted and has not ended.
pub(super) struct OpenOperation {
    pub operation: Operation,
    pub descriptor: Arc<Descriptor>,
    pub submitted_at: Instant,
}

/// The operations of a bucket, in the order of its calls.
pub(super) struct OpenBucket {
    pub operations: Vec<Operation>,
    pub descriptor: Arc<Descriptor>,
    pub submitted_at: Instant,
}

/// An open operation, wherever it is kept.
#[derive(Clone, Copy)]
pub(super) struct Open<'a> {
    pub operation: &'a Operation,
    pub descriptor: &'a Arc<Descriptor>,
    pub submitted_at: Instant,
}

impl OpenOperation {
    pub fn view(&self) -> Open<'_> {
        let Self { operation, descriptor, submitted_at } = self;
        Open { operation, descriptor, submitted_at: *submitted_at }
    }
}

impl OpenBucket {
    pub fn into_single(self) -> impl Iterator<Item = OpenOperation> {
        let Self { operations, descriptor, submitted_at } = self;
        operations.into_iter().enumerate().map(move |(slot, operation)| {
            let descriptor = calls_of(&descriptor)[slot].descriptor.clone();
            OpenOperation { operation, descriptor, submitted_at }
        })
    }

    fn has_call(&self, key: &Key) -> bool {
        self.descriptor.key.set == key.set
            && self.descriptor.bucket().is_some_and(|it| it.has_call_named(&key.name))
    }
}

/// A bucket stays whole only while none of its keys has a single operation. So the operations of one key
/// are either all in buckets or all single, and in both cases they are in their order.
#[derive(Default)]
pub(super) struct OpenOperations {
    /// Each key has its oldest operation, and then the later ones.
    single: HashMap<Key, (OpenOperation, VecDeque<OpenOperation>)>,
    buckets: VecDeque<OpenBucket>,
}

impl OpenOperations {
    pub fn is_empty(&self) -> bool {
        self.single.is_empty() && self.buckets.is_empty()
    }

    #[inline]
    pub fn push(&mut self, operation: OpenOperation) {
        self.split_for(&operation.descriptor.key);
        match self.single.entry(operation.descriptor.key.clone()) {
            Entry::Occupied(mut entry) => entry.get_mut().1.push_back(operation),
            Entry::Vacant(entry) => {
                entry.insert((operation, VecDeque::new()));
            }
        }
    }

    pub fn push_bucket(&mut self, bucket: OpenBucket) {
        let meets_single = self.single.keys().any(|key| bucket.has_call(key));
        self.buckets.push_back(bucket);
        if meets_single {
            self.split();
        }
    }

    /// Takes out the oldest operation that has this key.
    #[inline]
    pub fn take(&mut self, key: &Key) -> Option<OpenOperation> {
        self.split_for(key);
        let (key, (first, mut later)) = self.single.remove_entry(key)?;
        if let Some(next) = later.pop_front() {
            self.single.insert(key, (next, later));
        }
        Some(first)
    }

    /// Takes out the oldest such bucket. `None` if that has been split.
    pub fn take_bucket(&mut self, descriptor: &Arc<Descriptor>) -> Option<OpenBucket> {
        self.buckets.remove(self.buckets.iter().position(|it| it.descriptor == *descriptor)?)
    }

    /// Takes out the send of this key that has `position` older ones.
    pub fn take_at(&mut self, key: &Key, position: usize) -> Option<OpenOperation> {
        match position.checked_sub(1) {
            None => self.take(key),
            Some(index) => self.single.get_mut(key)?.1.remove(index),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Open<'_>> {
        let single = self.single.values().flat_map(|(first, later)| once(first).chain(later));
        let planned = self.buckets.iter().flat_map(|bucket| {
            let submitted_at = bucket.submitted_at;
            let calls = calls_of(&bucket.descriptor).iter().map(|item| &item.descriptor);
            let calls = calls.zip(&bucket.operations);
            calls.map(move |(descriptor, operation)| Open { operation, descriptor, submitted_at })
        });
        single.map(OpenOperation::view).chain(planned)
    }

    /// How many sends of this key there are.
    pub fn count(&self, key: &Key) -> usize {
        self.single.get(key).map_or(0, |(_, later)| 1 + later.len())
    }

    pub fn has_send(&self) -> bool {
        self.single.keys().any(|key| matches!(key.name, Name::Send(_)))
    }

    pub fn has_join(&self) -> bool {
        self.single.keys().any(|key| key.name == Name::Join)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Operation> {
        let single = self.single.drain().flat_map(|(_, (first, later))| once(first).chain(later));
        let planned = self.buckets.drain(..).flat_map(|bucket| bucket.operations);
        single.map(|open| open.operation).chain(planned)
    }

    #[inline]
    fn split_for(&mut self, key: &Key) {
        if self.buckets.iter().any(|bucket| bucket.has_call(key)) {
            self.split();
        }
    }

    #[cold]
    fn split(&mut self) {
        let buckets = std::mem::take(&mut self.buckets);
        buckets.into_iter().flat_map(OpenBucket::into_single).for_each(|it| self.push(it));
    }
}

fn calls_of(bucket: &Descriptor) -> &[Item] {
    bucket.bucket().map_or(&[], Bucket::items)
}
