//! Merging the requests of a subtree, so that the coordinator's work does not grow with the ranks.
//!
//! An operation cannot run before all its ranks have asked, so nothing is lost by holding their
//! requests until the subtree's last one comes. Holding is never needed for correctness, and ends
//! whenever it might do harm: at each tick, and before a join or a leave.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::{Decision, Key, Name, Rank, RankSet, Request, SetId, Verdict};

enum State {
    /// No rank of the subtree has another open request of this key, so these are of one turn. The
    /// number orders what is held by age.
    Held(u64, Request),
    /// This many ranks' requests have gone up and have no answer yet. More follow them at once.
    Unanswered(usize),
}

pub(super) struct Relay {
    subtree: RankSet,
    /// The subtree's ranks in each process set that none of them has left.
    sets: HashMap<SetId, RankSet>,
    joins: Vec<(SetId, Rank)>,
    joined: RankSet,
    keys: HashMap<Key, State>,
    offers: u64,
}

impl Relay {
    pub fn new(subtree: RankSet) -> Self {
        let (joins, joined, keys, offers) = Default::default();
        let sets = [(SetId::WORLD, subtree.clone())].into_iter().collect();
        Self { subtree, sets, joins, joined, keys, offers }
    }

    /// Passes to `send` what must go up now.
    pub fn offer(&mut self, mut request: Request, mut send: impl FnMut(Request)) {
        let key = &request.descriptor.key;
        match key.name {
            Name::Tensor(_) | Name::Barrier => {}
            Name::Set(_) => return send(request),
            Name::Join => {
                self.joins.push((key.set, request.rank));
                self.joined.insert(request.rank);
                self.release(&mut send);
                return send(request);
            }
        }
        self.offers += 1;
        let expected = self.sets.get(&key.set);
        let state = self.keys.entry(key.clone()).or_insert(State::Unanswered(0));
        let (age, unanswered) = match std::mem::replace(state, State::Unanswered(0)) {
            State::Unanswered(count) => (self.offers, count),
            State::Held(age, held)
                if held.descriptor == request.descriptor
                    && !held.ranks().intersects(&request.ranks()) =>
            {
                request.follow(held);
                (age, 0)
            }
            State::Held(age, held) => {
                let count = held.count();
                send(held);
                (age, count)
            }
        };
        let is_awaited = |expected: &RankSet| {
            !expected.difference(&self.joined).difference(&request.ranks()).is_empty()
        };
        if unanswered == 0 && expected.is_some_and(is_awaited) {
            *state = State::Held(age, request);
        } else {
            *state = State::Unanswered(unanswered + request.count());
            send(request);
        }
    }

    /// Passes everything that is held to `send`, the oldest first.
    pub fn release(&mut self, send: impl FnMut(Request)) {
        let mut held = Vec::new();
        for state in self.keys.values_mut() {
            if let State::Held(_, request) = state {
                let unanswered = State::Unanswered(request.count());
                if let State::Held(age, request) = std::mem::replace(state, unanswered) {
                    held.push((age, request));
                }
            }
        }
        held.sort_unstable_by_key(|(age, _)| *age);
        held.into_iter().map(|(_, request)| request).for_each(send);
    }

    /// A rank of the subtree leaves `set`, whose requests are not held from now on.
    pub fn leave(&mut self, set: SetId, send: impl FnMut(Request)) {
        self.release(send);
        self.sets.retain(|&id, _| id != set && set != SetId::WORLD);
    }

    /// Learns from a decision on its way down.
    pub fn note(&mut self, decision: &Decision) {
        match decision {
            Decision::Run(batch) => {
                let count = batch.contributors.intersection(&self.subtree).len();
                batch.items.iter().for_each(|item| self.answer(&item.descriptor.key, count));
            }
            Decision::Settle { ranks, descriptor, verdict, .. } => {
                let (ours, key) = (ranks.intersection(&self.subtree), &descriptor.key);
                self.answer(key, ours.len());
                if key.name == Name::Join {
                    self.joins.retain(|&(set, rank)| set != key.set || !ours.contains(rank));
                    self.joined = self.joins.iter().map(|&(_, rank)| rank).collect();
                } else if let Verdict::SetMade(id) = verdict {
                    self.sets.insert(*id, ours);
                }
            }
            Decision::Clique(..) => {}
        }
    }

    fn answer(&mut self, key: &Key, count: usize) {
        if let Entry::Occupied(mut entry) = self.keys.entry(key.clone())
            && let State::Unanswered(unanswered) = entry.get_mut()
        {
            *unanswered = unanswered.saturating_sub(count);
            if *unanswered == 0 {
                entry.remove();
            }
        }
    }
}
