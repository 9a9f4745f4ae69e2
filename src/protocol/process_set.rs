//! What the coordinator knows about one process set: its open turns, and who has joined or left.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::time::Duration;

use foldhash::HashMap;

use super::turn::Turn;
use super::{Name, Rank, RankSet, Request, SetId};

pub(super) struct ProcessSet {
    pub ranks: RankSet,
    /// This set, the one that it was made from, and so on up to the whole job.
    pub lineage: Vec<SetId>,
    pub left: RankSet,
    /// In the order in which they came, those on the sets that this one was made from included.
    joins: Vec<Join>,
    joined: RankSet,
    /// The contributors to the latest operation on tensors. They hold the newest weights.
    latest: RankSet,
    /// Whether that operation came before the last join ended.
    latest_is_old: bool,
    turns: HashMap<Name, Turns>,
}

#[derive(Clone, Copy)]
pub(super) struct Join {
    pub rank: Rank,
    /// The set on which the rank called `join`.
    pub on: SetId,
    pub at: Duration,
}

/// A name's open turns. There is more than one only behind a dropped handle.
struct Turns {
    first: Turn,
    later: VecDeque<Turn>,
}

/// A turn that needs no more requests, or a join that needs no more.
pub(super) enum Closed<T> {
    /// Every rank has arrived or joined.
    Complete(T),
    /// These ranks have left without arriving.
    Abandoned(T, RankSet),
}

impl ProcessSet {
    pub fn world(size: usize) -> Self {
        Self::new(vec![SetId::WORLD], RankSet::range(0..size))
    }

    fn new(lineage: Vec<SetId>, ranks: RankSet) -> Self {
        let (left, joined, latest) = Default::default();
        let (joins, turns) = Default::default();
        Self { ranks, lineage, left, joins, joined, latest, latest_is_old: true, turns }
    }

    /// A rank may have joined or left this set since it asked for the new one.
    pub fn subset(&self, id: SetId, ranks: RankSet) -> Self {
        let mut subset = Self::new([&[id], &self.lineage[..]].concat(), ranks);
        self.joins.iter().for_each(|&join| subset.join(join));
        subset.left = self.left.intersection(&subset.ranks);
        subset
    }

    /// The ranks that take part in operations of this name.
    pub fn participants<'a>(&'a self, name: &'a Name) -> &'a RankSet {
        match name {
            Name::Set(ranks) => ranks,
            _ => &self.ranks,
        }
    }

    /// Adds the request to the first turn that lacks its rank. Returns the name's first turn if
    /// that is now closed.
    pub fn add(&mut self, request: Request, now: Duration) -> Option<Closed<Turn>> {
        let entry = match self.turns.entry(request.descriptor.key.name.clone()) {
            Entry::Vacant(entry) => {
                entry.insert_entry(Turns { first: Turn::new(request, now), later: VecDeque::new() })
            }
            Entry::Occupied(mut entry) => {
                let Turns { first, later } = entry.get_mut();
                if first.arrived.contains(request.rank) {
                    let open = later.partition_point(|turn| turn.arrived.contains(request.rank));
                    match later.get_mut(open) {
                        Some(turn) => turn.add(request),
                        None => later.push_back(Turn::new(request, now)),
                    }
                    return None;
                }
                first.add(request);
                entry
            }
        };
        Self::close(entry, &self.ranks, &self.joined, &self.left)
    }

    /// Takes the name's first turn if it is closed. Later ones wait for it, which keeps them in order.
    pub fn close_turn(&mut self, name: &Name) -> Option<Closed<Turn>> {
        match self.turns.entry(name.clone()) {
            Entry::Occupied(entry) => Self::close(entry, &self.ranks, &self.joined, &self.left),
            Entry::Vacant(_) => None,
        }
    }

    fn close(
        mut entry: std::collections::hash_map::OccupiedEntry<'_, Name, Turns>,
        ranks: &RankSet,
        joined: &RankSet,
        left: &RankSet,
    ) -> Option<Closed<Turn>> {
        let participants = if let Name::Set(ranks) = entry.key() { ranks } else { ranks };
        let arrived = &entry.get().first.arrived;
        let gone = if arrived == participants {
            RankSet::default()
        } else if joined.is_empty() && left.is_empty() {
            return None;
        } else {
            let missing = participants.difference(arrived).difference(joined);
            if !missing.is_empty() && !missing.intersects(left) {
                return None;
            }
            missing.intersection(left)
        };
        let turn = match entry.get_mut().later.pop_front() {
            Some(next) => std::mem::replace(&mut entry.get_mut().first, next),
            None => entry.remove().first,
        };
        Some(if gone.is_empty() { Closed::Complete(turn) } else { Closed::Abandoned(turn, gone) })
    }

    /// Each name's first turn, with the ranks that it waits for.
    pub fn open_turns(&self) -> impl Iterator<Item = (&Turn, RankSet)> {
        self.turns.iter().map(|(name, Turns { first, .. })| {
            (first, self.participants(name).difference(&first.arrived).difference(&self.joined))
        })
    }

    /// Whether an operation that `rank` has submitted is still waiting for others.
    pub fn has_request_of(&self, rank: Rank) -> bool {
        self.turns.values().any(|turns| turns.first.arrived.contains(rank))
    }

    /// Operations that are in flight together close in no particular order, so of those in one
    /// epoch, the one that more ranks missed counts as the later.
    pub fn note_contributors(&mut self, contributors: &RankSet) {
        if std::mem::take(&mut self.latest_is_old) || !self.latest.intersects(contributors) {
            self.latest.clone_from(contributors);
        } else if self.latest != *contributors {
            self.latest = self.latest.intersection(contributors);
        }
    }

    /// Ignored for a rank that is not in this set, or has left it.
    pub fn join(&mut self, join: Join) {
        if self.ranks.contains(join.rank) && !self.left.contains(join.rank) {
            self.joins.push(join);
            self.joined.insert(join.rank);
        }
    }

    /// Forgets the joins that were made on the set `on`.
    pub fn unjoin(&mut self, on: SetId) {
        self.latest_is_old = true;
        self.joins.retain(|join| join.on != on);
        self.joined = self.joins.iter().map(|join| join.rank).collect();
    }

    /// The ranks that wait in `join` on this very set, and since when the latest of them does.
    pub fn joining(&self) -> Option<(RankSet, Duration)> {
        let own = self.joins.iter().filter(|join| join.on == self.lineage[0]);
        let latest = own.clone().next_back()?.at;
        Some((own.map(|join| join.rank).collect(), latest))
    }

    pub fn not_joined(&self) -> RankSet {
        self.ranks.difference(&self.joined)
    }

    /// The ranks that wait in `join` on this set, if their wait is over.
    pub fn close_join(&self) -> Option<Closed<RankSet>> {
        let missing = self.not_joined();
        if missing.is_empty() {
            Some(Closed::Complete(self.joining()?.0))
        } else if missing.intersects(&self.left) {
            Some(Closed::Abandoned(self.joining()?.0, missing.intersection(&self.left)))
        } else {
            None
        }
    }

    /// The last to join among the contributors to the latest operation, or among all ranks if
    /// there was none, as a rank within this set.
    pub fn last_rank(&self) -> usize {
        let candidates = if self.latest.is_empty() { &self.ranks } else { &self.latest };
        let last = self.joins.iter().rev().find(|join| candidates.contains(join.rank));
        self.ranks.position(last.expect("all ranks have joined").rank)
    }
}
