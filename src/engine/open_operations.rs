//! Operations that wait for a decision, by their keys.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::iter::once;
use std::time::Instant;

use foldhash::HashMap;
use proto::{Key, Name};

use super::Operation;

/// An operation, and when it was submitted.
pub(super) type Submitted = (Operation, Instant);

/// Each key has its oldest operation, and then the later ones.
#[derive(Default)]
pub(super) struct OpenOperations(HashMap<Key, (Submitted, VecDeque<Submitted>)>);

impl OpenOperations {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn push(&mut self, key: Key, operation: Submitted) {
        match self.0.entry(key) {
            Entry::Occupied(mut entry) => entry.get_mut().1.push_back(operation),
            Entry::Vacant(entry) => drop(entry.insert((operation, VecDeque::new()))),
        }
    }

    /// Takes out the oldest operation that has this key.
    #[inline]
    pub fn take(&mut self, key: &Key) -> Option<Submitted> {
        let (key, (first, mut later)) = self.0.remove_entry(key)?;
        if let Some(next) = later.pop_front() {
            self.0.insert(key, (next, later));
        }
        Some(first)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Submitted> {
        self.0.values().flat_map(|(first, later)| once(first).chain(later))
    }

    pub fn has_join(&self) -> bool {
        self.0.keys().any(|key| key.name == Name::Join)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Submitted> {
        self.0.drain().flat_map(|(_, (first, later))| once(first).chain(later))
    }
}
