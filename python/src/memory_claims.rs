//! Which operations in flight use which memory, so that a new one can go after those that it conflicts with.
//!
//! Two operations conflict if one writes to a byte that the other reads or writes. Strides count
//! too: a receive into one column of a matrix must not hold up the send of another.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use parking_lot::Mutex;
use pyo3::prelude::*;

/// Two tensors with more runs than this, and with no simple relation, are taken to overlap.
const MOST_RUNS_COMPARED: usize = 1 << 22;

/// A tensor's address, the size of its elements, its shape and its strides.
type Layout = (usize, usize, Vec<usize>, Vec<usize>);

/// The bytes of a tensor, as runs of equal length.
struct Footprint {
    start: usize,
    run: usize,
    /// For each dimension along which the runs repeat, its length and its stride in bytes.
    repeats: Vec<(usize, usize)>,
}

impl Footprint {
    /// `None` for a tensor with no elements.
    fn new((start, element, shape, strides): Layout) -> Option<Self> {
        if element == 0 || shape.contains(&0) {
            return None;
        }
        let mut repeats: Vec<_> = (shape.into_iter().zip(strides))
            .filter(|&(length, stride)| length > 1 && stride > 0)
            .map(|(length, stride)| (length, stride * element))
            .collect();
        repeats.sort_unstable_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        let mut run = element;
        while let Some((length, stride)) = repeats.pop_if(|(_, stride)| *stride <= run) {
            run += (length - 1) * stride;
        }
        Some(Self { start, run, repeats })
    }

    fn bounds(&self) -> Range<usize> {
        let last: usize = self.repeats.iter().map(|(length, stride)| (length - 1) * stride).sum();
        self.start..self.start + last + self.run
    }

    /// Where each run starts, in rising order.
    fn starts(&self) -> Vec<usize> {
        let mut starts = vec![self.start];
        for &(length, stride) in &self.repeats {
            let repeat = |start| (0..length).map(move |index| start + index * stride);
            starts = starts.into_iter().flat_map(repeat).collect();
        }
        starts.sort_unstable();
        starts
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.bounds(), other.bounds());
        if ours.end <= theirs.start || theirs.end <= ours.start {
            return false;
        } else if self.start == other.start || self.covers(other) || other.covers(self) {
            return true;
        } else if self.is_interleaved_with(other) {
            return false;
        } else if self.runs() + other.runs() > MOST_RUNS_COMPARED {
            return true;
        }
        let theirs = other.starts();
        self.starts().into_iter().any(|start| {
            let first = theirs.partition_point(|their_start| their_start + other.run <= start);
            theirs.get(first).is_some_and(|&their_start| their_start < start + self.run)
        })
    }

    fn runs(&self) -> usize {
        self.repeats.iter().map(|(length, _)| length).product()
    }

    /// Whether both repeat with one period, and take different parts of it, as two columns do.
    fn is_interleaved_with(&self, other: &Self) -> bool {
        let strides = || self.repeats.iter().chain(&other.repeats).map(|(_, stride)| *stride);
        let Some(period) = strides().min() else { return false };
        let distance = (other.start % period + period - self.start % period) % period;
        strides().all(|stride| stride % period == 0)
            && self.run <= distance
            && distance + other.run <= period
    }

    fn covers(&self, other: &Self) -> bool {
        let is_same =
            (self.start, self.run, &self.repeats) == (other.start, other.run, &other.repeats);
        is_same || (self.start <= other.start && other.bounds().end <= self.start + self.run)
    }
}

struct Claim {
    footprint: Footprint,
    is_written: bool,
    owner: usize,
}

/// A claim's first address, and a number that no other claim has.
type Key = (usize, u64);

#[derive(Default)]
struct Claims {
    by_address: BTreeMap<Key, Claim>,
    /// No claim's bounds are longer than this.
    longest: usize,
    count: u64,
    /// Each owner by its address, with the keys of its claims.
    owners: HashMap<usize, (Py<PyAny>, Vec<Key>)>,
}

impl Claims {
    fn conflicts<'a>(
        &'a self,
        footprint: &'a Footprint,
        is_written: bool,
    ) -> impl Iterator<Item = (&'a Key, &'a Claim)> {
        let Range { start, end } = footprint.bounds();
        let near = self.by_address.range((start.saturating_sub(self.longest), 0)..(end, 0));
        near.filter(move |(_, it)| {
            (is_written || it.is_written) && footprint.overlaps(&it.footprint)
        })
    }

    fn conflicting_owners(&self, py: Python<'_>, uses: &[(Footprint, bool)]) -> Vec<Py<PyAny>> {
        let claims = uses.iter().flat_map(|(footprint, writes)| self.conflicts(footprint, *writes));
        let mut owners: Vec<_> = claims.map(|(_, claim)| claim.owner).collect();
        owners.sort_unstable();
        owners.dedup();
        owners.iter().map(|owner| self.owners[owner].0.clone_ref(py)).collect()
    }
}

/// No Python code runs while the lock is held.
#[pyclass(frozen)]
#[derive(Default)]
pub struct MemoryClaims(Mutex<Claims>);

#[pymethods]
impl MemoryClaims {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __bool__(&self) -> bool {
        !self.0.lock().owners.is_empty()
    }

    /// Whether any operation reads or writes one of these bytes.
    fn is_used(&self, start: usize, bytes: usize) -> bool {
        let footprint = Footprint::new((start, bytes, Vec::new(), Vec::new()));
        footprint.is_some_and(|it| self.0.lock().conflicts(&it, true).next().is_some())
    }

    /// The owners that an operation on these tensors must go after.
    fn conflicts(&self, py: Python<'_>, read: Vec<Layout>, written: Vec<Layout>) -> Vec<Py<PyAny>> {
        self.0.lock().conflicting_owners(py, &uses(read, written))
    }

    /// Records that `owner` uses these tensors, and returns its `conflicts`. It must go after those.
    fn claim(
        &self,
        py: Python<'_>,
        owner: &Bound<'_, PyAny>,
        read: Vec<Layout>,
        written: Vec<Layout>,
    ) -> Vec<Py<PyAny>> {
        let (uses, mut claims) = (uses(read, written), self.0.lock());
        let (earlier, address) = (claims.conflicting_owners(py, &uses), owner.as_ptr().addr());
        for (footprint, is_written) in uses {
            // Whatever conflicts with a claim that this one overwrites goes after this owner, and so after
            // that claim's too. Dropping such claims keeps a long chain of calls on one tensor cheap.
            let conflicts = claims.conflicts(&footprint, is_written);
            let covered = conflicts.filter(|(_, it)| is_written && footprint.covers(&it.footprint));
            for key in covered.map(|(key, _)| *key).collect::<Vec<_>>() {
                claims.by_address.remove(&key);
            }
            claims.count += 1;
            claims.longest = claims.longest.max(footprint.bounds().len());
            let key = (footprint.start, claims.count);
            claims.by_address.insert(key, Claim { footprint, is_written, owner: address });
            let new_owner = || (owner.clone().unbind(), Vec::new());
            claims.owners.entry(address).or_insert_with(new_owner).1.push(key);
        }
        earlier
    }

    /// The caller has a reference to `owner`, so dropping this one runs no destructor.
    fn release(&self, owner: &Bound<'_, PyAny>) {
        let mut claims = self.0.lock();
        let Some((_, keys)) = claims.owners.remove(&owner.as_ptr().addr()) else { return };
        for key in keys {
            claims.by_address.remove(&key);
        }
        if claims.owners.is_empty() {
            claims.longest = 0;
        }
    }
}

/// Each footprint, and whether it is written.
fn uses(read: Vec<Layout>, written: Vec<Layout>) -> Vec<(Footprint, bool)> {
    let of = |layouts: Vec<Layout>, is_written| {
        layouts.into_iter().filter_map(Footprint::new).map(move |it| (it, is_written))
    };
    of(read, false).chain(of(written, true)).collect()
}
