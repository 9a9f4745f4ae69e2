//! Sets of ranks. The ranks that are ready for an operation are kept as a set and never as a count, so
//! that no rank can be counted twice.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::limits;

/// A rank in the whole job, not in a process set.
pub type Rank = usize;

type Runs = SmallVec<[(u32, u32); 2]>;

/// Sorted half-open runs that neither overlap nor touch, so that equal sets are stored equally.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Runs")]
pub struct RankSet(Runs);

impl RankSet {
    pub fn range(ranks: Range<Rank>) -> Self {
        let mut set = Self::default();
        set.push(ranks.start as u32, ranks.end as u32);
        set
    }

    pub fn single(rank: Rank) -> Self {
        Self::range(rank..rank + 1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|(start, end)| (end - start) as usize).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.0.iter().flat_map(|&(start, end)| start as Rank..end as Rank)
    }

    pub fn contains(&self, rank: Rank) -> bool {
        let run = self.0.partition_point(|&(_, end)| end as Rank <= rank);
        self.0.get(run).is_some_and(|&(start, _)| start as Rank <= rank)
    }

    /// How many ranks of the set are lower than `rank`. In a process set, that is the number
    /// of `rank` within the set.
    pub fn position(&self, rank: Rank) -> usize {
        self.0
            .iter()
            .map(|&(start, end)| rank.clamp(start as Rank, end as Rank) - start as Rank)
            .sum()
    }

    /// The rank that has this [`position`](Self::position).
    pub fn nth(&self, position: usize) -> Option<Rank> {
        self.iter().nth(position)
    }

    pub fn insert(&mut self, rank: Rank) {
        let rank = rank as u32;
        let runs = &mut self.0;
        let at = runs.partition_point(|&(_, end)| end < rank);
        match runs.get(at).copied() {
            Some((_, end)) if end == rank => match runs.get(at + 1) {
                Some(&(next, _)) if next == rank + 1 => runs[at].1 = runs.remove(at + 1).1,
                _ => runs[at].1 += 1,
            },
            Some((start, _)) if start <= rank => {}
            Some((start, _)) if start == rank + 1 => runs[at].0 = rank,
            _ => runs.insert(at, (rank, rank + 1)),
        }
    }

    /// Makes this the union of the two.
    pub fn add(&mut self, other: &Self) {
        let runs = &mut self.0;
        for &(mut start, mut end) in &other.0 {
            let first = runs.partition_point(|&(_, theirs)| theirs < start);
            let beyond = runs.partition_point(|&(theirs, _)| theirs <= end);
            if first < beyond {
                start = start.min(runs[first].0);
                end = end.max(runs[beyond - 1].1);
                runs.drain(first + 1..beyond);
                runs[first] = (start, end);
            } else {
                runs.insert(first, (start, end));
            }
        }
    }

    pub fn includes(&self, other: &Self) -> bool {
        other.0.iter().all(|&(start, end)| {
            let run = self.0.partition_point(|&(_, ours)| ours <= start);
            self.0.get(run).is_some_and(|&run| run.0 <= start && end <= run.1)
        })
    }

    pub fn difference(&self, other: &Self) -> Self {
        let mut result = Self::default();
        let mut holes = other.0.iter().peekable();
        for &(mut start, end) in &self.0 {
            while let Some(&&(hole_start, hole_end)) = holes.peek()
                && hole_start < end
            {
                result.push(start, hole_start);
                start = start.max(hole_end);
                if hole_end > end {
                    break;
                }
                holes.next();
            }
            result.push(start, end);
        }
        result
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.difference(&self.difference(other))
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.0.iter().any(|&(start, end)| {
            let run = other.0.partition_point(|&(_, other_end)| other_end <= start);
            other.0.get(run).is_some_and(|&(other_start, _)| other_start < end)
        })
    }

    /// The word that agrees with this set as a subject: `set.verb("has", "have")`.
    pub fn verb<'a>(&self, singular: &'a str, plural: &'a str) -> &'a str {
        if self.len() == 1 { singular } else { plural }
    }

    /// Appends a run that lies beyond all others, unless it is empty.
    fn push(&mut self, start: u32, end: u32) {
        if start < end {
            self.0.push((start, end));
        }
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        let mut set = Self::default();
        ranks.into_iter().for_each(|rank| set.insert(rank));
        set
    }
}

impl TryFrom<Runs> for RankSet {
    type Error = &'static str;

    fn try_from(runs: Runs) -> Result<Self, Self::Error> {
        let valid = runs.iter().all(|&(start, end)| start < end && end as usize <= limits::RANKS)
            && runs.windows(2).all(|pair| pair[0].1 < pair[1].0);
        valid.then_some(Self(runs)).ok_or("malformed set of ranks")
    }
}

/// `rank 3`, or `ranks 0, 4-7`.
impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        f.write_str(if self.is_empty() { "no rank" } else { self.verb("rank", "ranks") })?;
        for (index, &(start, end)) in self.0.iter().enumerate() {
            if index == SHOWN {
                return write!(f, " and {} more", self.len() - self.position(start as Rank));
            }
            write!(f, "{} {start}", if index == 0 { "" } else { "," })?;
            if end - start > 1 {
                write!(f, "-{}", end - 1)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
