//! What the coordinator knows about one process set: its open rounds, and who has joined or left.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::mailbox::Mailbox;
use crate::plan::Votes;
use crate::round::Round;
use crate::{Envelope, Failure, Kind, Name, Rank, RankSet, Request, SetId, Signature};

pub(crate) struct ProcessSet {
    pub ranks: RankSet,
    pub id: SetId,
    /// The set from which this one was made.
    pub parent: Option<SetId>,
    /// The sets that were made directly from this one, and still exist.
    pub subsets: BTreeSet<SetId>,
    pub left: RankSet,
    /// The ranks that have left because they panicked.
    pub panicked: RankSet,
    /// The first rank to leave because of an error, and that error.
    pub first_error: Option<(Rank, Arc<str>)>,
    /// The timeout that has ended the set. Every later request fails with it.
    pub failure: Option<Failure>,
    /// The joins of this set's ranks, in the order in which they came. A join on a set that this set
    /// was made from counts too.
    joins: Vec<Join>,
    joined: RankSet,
    /// The ranks whose join a recall has ended, until a join on this set is complete. They take part in
    /// operations again, but have missed the others' batches.
    pub recalled: RankSet,
    /// The contributors to the latest operation on tensors. They hold the newest weights.
    latest: RankSet,
    /// Whether that operation came before the last join ended.
    latest_is_old: bool,
    /// Buckets have rounds only while all ranks are active, and only for calls whose names have none.
    rounds: HashMap<Name, Rounds>,
    pub mailbox: Mailbox,
    pub votes: Votes,
}

#[derive(Clone, Copy)]
pub(crate) struct Join {
    pub rank: Rank,
    /// The set on which the rank called `join`.
    pub on: SetId,
    pub at: Duration,
}

/// The open rounds of one name. There are several if a rank submits the name again before the first
/// round has closed, as it does with unnamed calls or after dropping a handle.
struct Rounds {
    first: Round,
    later: VecDeque<Round>,
}

impl Rounds {
    fn iter(&self) -> impl Iterator<Item = &Round> {
        std::iter::once(&self.first).chain(&self.later)
    }

    fn first_without(&self, rank: Rank) -> Option<&Round> {
        let has_rank = |round: &Round| round.arrived.contains(rank);
        match has_rank(&self.first) {
            true => self.later.get(self.later.partition_point(has_rank)),
            false => Some(&self.first),
        }
    }
}

/// A round or a join that no longer waits for any rank.
pub(crate) enum Closed<T> {
    /// Every rank has arrived or joined.
    Complete(T),
    /// These ranks have left without arriving.
    Abandoned(T, RankSet),
}

impl ProcessSet {
    pub fn world(size: usize) -> Self {
        Self::new(SetId::WORLD, None, RankSet::range(0..size))
    }

    fn new(id: SetId, parent: Option<SetId>, ranks: RankSet) -> Self {
        Self {
            ranks,
            id,
            parent,
            subsets: BTreeSet::new(),
            left: RankSet::default(),
            panicked: RankSet::default(),
            first_error: None,
            failure: None,
            joins: Vec::new(),
            joined: RankSet::default(),
            recalled: RankSet::default(),
            latest: RankSet::default(),
            latest_is_old: true,
            rounds: HashMap::default(),
            mailbox: Mailbox::default(),
            votes: Votes::default(),
        }
    }

    /// A new set of some of these ranks. A rank may have joined or left this set since it asked for
    /// the new one, and that carries over.
    pub fn subset(&mut self, id: SetId, ranks: RankSet) -> Self {
        self.subsets.insert(id);
        let mut subset = Self::new(id, Some(self.id), ranks);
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

    /// Whether a correct member could have sent the request.
    pub fn admits(&self, request: &Request) -> bool {
        let (name, rank) = (&request.descriptor.key.name, request.rank);
        let is_name_valid = match *name {
            Name::Set(ref ranks) => self.ranks.includes(ranks),
            Name::Send(Envelope { to, from, .. }) => from == Some(rank) && self.ranks.contains(to),
            Name::Receive(Envelope { to, from, .. }) => {
                to == rank && from.is_none_or(|from| self.ranks.contains(from))
            }
            _ => true,
        };
        let size = self.ranks.len();
        let fits_size = match &request.descriptor.first_call().signature {
            Signature::Tensors { kind: Kind::Alltoall, .. } => {
                request.args.iter().all(|(_, args)| args.rows.len() == size)
            }
            Signature::Tensors { kind, .. } => kind.root().is_none_or(|root| root < size),
            _ => true,
        };
        is_name_valid
            && fits_size
            && self.participants(name).contains(rank)
            && self.participants(name).includes(&request.earlier)
            && !self.left.contains(rank)
    }

    /// Whether the request is a merged one with a rank that is already in the round that it would enter.
    pub fn would_count_twice(&self, request: &Request) -> bool {
        !request.earlier.is_empty()
            && (self.rounds.get(&request.descriptor.key.name))
                .and_then(|rounds| rounds.first_without(request.rank))
                .is_some_and(|round| round.arrived.intersects(&request.earlier))
    }

    /// The ranks that a send or receive waits for. A receive from any rank can take a send of its own
    /// rank too, but waits for one only if the set has no other rank.
    pub fn peers(&self, name: &Name) -> RankSet {
        match *name {
            Name::Send(Envelope { to, .. }) => RankSet::single(to),
            Name::Receive(Envelope { from: Some(from), .. }) => RankSet::single(from),
            Name::Receive(Envelope { to, .. }) if self.ranks.len() > 1 => {
                self.ranks.difference(&RankSet::single(to))
            }
            _ => self.ranks.clone(),
        }
    }

    /// Makes way for a request: splits the open buckets unless it can be matched beside them. Returns false
    /// if it is a bucket that must be split itself.
    pub fn make_way_for(&mut self, request: &Request) -> bool {
        let descriptor = &request.descriptor;
        let buckets = || self.rounds.get(&Name::Bucket).into_iter().flat_map(Rounds::iter);
        let fits = match descriptor.bucket() {
            Some(bucket) => {
                let own_round = buckets().find(|round| !round.arrived.contains(request.rank));
                self.failure.is_none()
                    && self.are_all_active()
                    && own_round.is_none_or(|round| round.descriptor == *descriptor)
                    && !self
                        .rounds
                        .keys()
                        .any(|it| *it != Name::Bucket && bucket.has_call_named(it))
            }
            None => !buckets()
                .filter_map(|round| round.descriptor.bucket())
                .any(|bucket| bucket.has_call_named(&descriptor.key.name)),
        };
        if !fits {
            self.split_buckets();
        }
        fits || descriptor.bucket().is_none()
    }

    /// Replaces the open rounds of buckets with those of their calls. None of these is complete.
    pub fn split_buckets(&mut self) {
        let Some(buckets) = self.rounds.remove(&Name::Bucket) else { return };
        for round in buckets.iter().flat_map(Round::split) {
            match self.rounds.entry(round.descriptor.key.name.clone()) {
                Entry::Occupied(mut entry) => entry.get_mut().later.push_back(round),
                Entry::Vacant(entry) => {
                    entry.insert(Rounds { first: round, later: VecDeque::new() });
                }
            }
        }
    }

    /// Adds the request to the first round that lacks its rank. If that closes the name's first
    /// round, returns the round.
    pub fn add(&mut self, request: Request, now: Duration) -> Option<Closed<Round>> {
        let entry = match self.rounds.entry(request.descriptor.key.name.clone()) {
            Entry::Vacant(entry) => entry
                .insert_entry(Rounds { first: Round::new(request, now), later: VecDeque::new() }),
            Entry::Occupied(mut entry) => {
                let Rounds { first, later } = entry.get_mut();
                if first.arrived.contains(request.rank) {
                    let open = later.partition_point(|round| round.arrived.contains(request.rank));
                    match later.get_mut(open) {
                        Some(round) => round.add(request),
                        None => later.push_back(Round::new(request, now)),
                    }
                    return None;
                }
                first.add(request);
                entry
            }
        };
        Self::close(entry, &self.ranks, &self.joined, &self.left)
    }

    /// Takes the name's first round if it is closed. Later rounds never close before the first.
    pub fn close_round(&mut self, name: &Name) -> Option<Closed<Round>> {
        match self.rounds.entry(name.clone()) {
            Entry::Occupied(entry) => Self::close(entry, &self.ranks, &self.joined, &self.left),
            Entry::Vacant(_) => None,
        }
    }

    fn close(
        mut entry: std::collections::hash_map::OccupiedEntry<'_, Name, Rounds>,
        ranks: &RankSet,
        joined: &RankSet,
        left: &RankSet,
    ) -> Option<Closed<Round>> {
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
        let round = match entry.get_mut().later.pop_front() {
            Some(next) => std::mem::replace(&mut entry.get_mut().first, next),
            None => entry.remove().first,
        };
        Some(if gone.is_empty() { Closed::Complete(round) } else { Closed::Abandoned(round, gone) })
    }

    /// Removes all open rounds. Those of one name stay in their order.
    pub fn take_rounds(&mut self) -> Vec<Round> {
        self.split_buckets();
        let rounds = self.rounds.drain().map(|(_, rounds)| rounds);
        rounds.flat_map(|Rounds { first, later }| std::iter::once(first).chain(later)).collect()
    }

    /// Each name's first round, with the ranks that it waits for.
    pub fn open_rounds(&self) -> impl Iterator<Item = (&Round, RankSet)> {
        self.rounds.iter().map(|(name, Rounds { first, .. })| {
            (first, self.participants(name).difference(&first.arrived).difference(&self.joined))
        })
    }

    /// Whether an operation that `rank` has submitted is still waiting for others.
    pub fn has_request_of(&self, rank: Rank) -> bool {
        self.rounds.values().any(|rounds| rounds.first.arrived.contains(rank))
            || self.mailbox.open().any(|posted| posted.rank == rank)
    }

    /// Records who contributed to an operation, for [`last_rank`](Self::last_rank).
    ///
    /// Operations that are in flight together close in no particular order. So between two joins, the
    /// operation with fewer contributors counts as the later one.
    pub fn note_contributors(&mut self, contributors: &RankSet) {
        if std::mem::take(&mut self.latest_is_old) || !self.latest.intersects(contributors) {
            self.latest.clone_from(contributors);
        } else if self.latest != *contributors {
            self.latest = self.latest.intersection(contributors);
        }
    }

    /// Records a join, unless its rank is not in this set or has left it.
    pub fn join(&mut self, join: Join) {
        if self.ranks.contains(join.rank) && !self.left.contains(join.rank) {
            self.split_buckets();
            self.joins.push(join);
            self.joined.insert(join.rank);
        }
    }

    pub fn leave(&mut self, rank: Rank) {
        self.split_buckets();
        self.left.insert(rank);
    }

    /// Forgets the joins that were made on the set `on`.
    pub fn end_join_on(&mut self, on: SetId) {
        if on == self.id {
            self.recalled = RankSet::default();
        }
        self.latest_is_old = true;
        self.joins.retain(|join| join.on != on);
        self.joined = self.joins.iter().map(|join| join.rank).collect();
    }

    /// The ranks that wait in `join` on this set itself, and when the latest of them called it.
    pub fn joining(&self) -> Option<(RankSet, Duration)> {
        let own = self.joins.iter().filter(|join| join.on == self.id);
        let latest = own.clone().next_back()?.at;
        Some((own.map(|join| join.rank).collect(), latest))
    }

    /// Whether no rank has joined or left.
    pub fn are_all_active(&self) -> bool {
        self.joined.is_empty() && self.left.is_empty()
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
    /// there was none, as a rank within this set. It is never a rank that has been recalled.
    pub fn last_rank(&self) -> usize {
        let mut candidates = self.latest.difference(&self.recalled);
        if candidates.is_empty() {
            candidates = self.ranks.difference(&self.recalled);
        }
        let last = self.joins.iter().rev().find(|join| candidates.contains(join.rank));
        self.ranks.position(last.expect("all ranks have joined").rank)
    }
}
