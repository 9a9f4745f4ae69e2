//! The bytes that an array occupies, and whether two arrays have one in common.
//!
//! Strides count: a receive into one column of a matrix must not hold up the send of another.

use std::cmp::Reverse;
use std::ops::Range;

use super::layout::Layout;

/// Two arrays with more runs than this, and with no simple relation, are taken to overlap.
const MOST_RUNS_COMPARED: usize = 1 << 22;

/// The bytes of an array, as runs of equal length.
#[derive(Clone)]
pub struct Footprint {
    start: usize,
    run: usize,
    /// For each dimension along which the runs repeat, its length and its stride in bytes.
    repeats: Vec<(usize, usize)>,
}

impl Footprint {
    /// `None` for an array that has no memory.
    pub(super) fn of(layout: &Layout) -> Option<Self> {
        if layout.address == 0 || layout.shape.contains(&0) {
            return None;
        }
        let mut start = layout.address;
        let mut run = layout.element.size();
        let Some(strides) = &layout.strides else {
            return Some(Self { start, run: run * layout.elements(), repeats: Vec::new() });
        };
        let mut repeats = Vec::new();
        for (&length, &stride) in layout.shape.iter().zip(strides) {
            if stride < 0 {
                start -= (length - 1) * stride.unsigned_abs();
            }
            if length > 1 && stride != 0 {
                repeats.push((length, stride.unsigned_abs()));
            }
        }
        repeats.sort_unstable_by_key(|&(_, stride)| Reverse(stride));
        while let Some((length, stride)) = repeats.pop_if(|(_, stride)| *stride <= run) {
            run += (length - 1) * stride;
        }
        Some(Self { start, run, repeats })
    }

    pub fn bounds(&self) -> Range<usize> {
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

    pub fn overlaps(&self, other: &Self) -> bool {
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

    pub fn covers(&self, other: &Self) -> bool {
        let is_same =
            (self.start, self.run, &self.repeats) == (other.start, other.run, &other.repeats);
        is_same || (self.start <= other.start && other.bounds().end <= self.start + self.run)
    }
}
