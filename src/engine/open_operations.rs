//! Operations that wait for a decision, by their keys.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::iter::once;
use std::time::Instant;

use foldhash::HashMap;
use proto::{Key, Name};

use super::Operation;

/// An operation that has been submitted and has not ended.
pub(super) struct OpenOperation {
    pub operation: Operation,
    pub submitted_at: Instant,
}

/// Each key has its oldest operation, and then the later ones.
#[derive(Default)]
pub(super) struct OpenOperations(HashMap<Key, (OpenOperation, VecDeque<OpenOperation>)>);

impl OpenOperations {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn push(&mut self, key: Key, operation: OpenOperation) {
        match self.0.entry(key) {
            Entry::Occupied(mut entry) => entry.get_mut().1.push_back(operation),
            Entry::Vacant(entry) => {
                entry.insert((operation, VecDeque::new()));
            }
        }
    }

    /// Takes out the oldest operation that has this key.
    #[inline]
    pub fn take(&mut self, key: &Key) -> Option<OpenOperation> {
        let (key, (first, mut later)) = self.0.remove_entry(key)?;
        if let Some(next) = later.pop_front() {
            self.0.insert(key, (next, later));
        }
        Some(first)
    }

    /// Takes out the operation of this key that has `position` older ones.
    pub fn take_at(&mut self, key: &Key, position: usize) -> Option<OpenOperation> {
        match position.checked_sub(1) {
            None => self.take(key),
            Some(index) => self.0.get_mut(key)?.1.remove(index),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &OpenOperation> {
        self.0.values().flat_map(|(first, later)| once(first).chain(later))
    }

    pub fn count(&self, key: &Key) -> usize {
        self.0.get(key).map_or(0, |(_, later)| 1 + later.len())
    }

    pub fn has_send(&self) -> bool {
        self.0.keys().any(|key| matches!(key.name, Name::Send(_)))
    }

    pub fn has_join(&self) -> bool {
        self.0.keys().any(|key| key.name == Name::Join)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = OpenOperation> {
        self.0.drain().flat_map(|(_, (first, later))| once(first).chain(later))
    }
}
