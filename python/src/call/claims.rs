//! Which calls in flight use which memory, so that a new one can go after those that it conflicts with.
//!
//! Two calls conflict if one writes to a byte that the other reads or writes.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::array::Footprint;

struct Claim<T> {
    footprint: Footprint,
    is_written: bool,
    call: T,
}

/// A claim's first address, and a number that no other claim has.
pub type Key = (usize, u64);

pub struct Claims<T> {
    by_address: BTreeMap<Key, Claim<T>>,
    /// No claim's bounds are longer than this.
    longest: usize,
    count: u64,
}

impl<T> Claims<T> {
    pub const fn new() -> Self {
        Self { by_address: BTreeMap::new(), longest: 0, count: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.by_address.is_empty()
    }

    /// The calls that a new call on this memory must go after. One may come several times.
    pub fn conflicts<'a>(
        &'a self,
        footprint: &'a Footprint,
        is_written: bool,
    ) -> impl Iterator<Item = &'a T> {
        let conflicts = move |it: &&Claim<T>| {
            (is_written || it.is_written) && footprint.overlaps(&it.footprint)
        };
        let near = self.by_address.range(self.near(footprint));
        near.map(|(_, claim)| claim).filter(conflicts).map(|claim| &claim.call)
    }

    /// Removes the claims that lie within memory which a new call writes, and returns their calls.
    ///
    /// Whatever conflicts with them goes after the new call, and so after theirs too. This keeps a long
    /// chain of calls on one tensor cheap.
    pub fn supersede(&mut self, written: &Footprint) -> impl Iterator<Item = T> {
        let near = self.near(written);
        let covered = self.by_address.extract_if(near, |_, claim| written.covers(&claim.footprint));
        covered.map(|(_, claim)| claim.call)
    }

    pub fn insert(&mut self, footprint: Footprint, is_written: bool, call: T) -> Key {
        let bounds = footprint.bounds();
        self.count += 1;
        self.longest = self.longest.max(bounds.len());
        let key = (bounds.start, self.count);
        self.by_address.insert(key, Claim { footprint, is_written, call });
        key
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        let claim = self.by_address.remove(&key)?;
        if self.is_empty() {
            self.longest = 0;
        }
        Some(claim.call)
    }

    fn near(&self, footprint: &Footprint) -> Range<Key> {
        let Range { start, end } = footprint.bounds();
        (start.saturating_sub(self.longest), 0)..(end, 0)
    }
}
