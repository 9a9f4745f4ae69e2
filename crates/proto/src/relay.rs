//! A relay merges the requests of its subtree, so that the coordinator's work does not grow with the
//! number of ranks. For example, a host with 8 ranks sends one request for each tensor, not 8.
//!
//! An operation cannot run before all its ranks have asked for it, so the relay loses nothing by
//! holding requests until the last one of its subtree comes. Holding is only an optimisation. The relay
//! sends everything that it holds at each tick, so that stalls are reported, and before it passes on a
//! join or a leave, which must not overtake a request.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::{Decision, Key, Name, Outcome, Rank, RankSet, Request, SetId};

/// What the relay knows about one key.
enum State {
    /// These merged requests are being held. No rank of the subtree has another open request for the
    /// key, so they all belong to one round. The number says in which order the keys were first held.
    Held(u64, Request),
    /// This many requests have been sent up and have no answer yet. A further request may belong to
    /// the same round or to the next one, so it is sent at once and never merged.
    Unanswered(usize),
}

pub(crate) struct Relay {
    subtree: RankSet,
    /// The subtree's ranks in each process set. A set is removed when one of these ranks leaves it.
    sets: BTreeMap<SetId, RankSet>,
    joins: Vec<(SetId, Rank)>,
    joined: RankSet,
    keys: HashMap<Key, State>,
    offers: u64,
    /// Whether a request has been held since the last release.
    may_hold: bool,
}

impl Relay {
    pub fn new(subtree: RankSet) -> Self {
        let sets = [(SetId::WORLD, subtree.clone())].into_iter().collect();
        Self {
            subtree,
            sets,
            joins: Vec::new(),
            joined: RankSet::default(),
            keys: HashMap::default(),
            offers: 0,
            may_hold: false,
        }
    }

    /// Takes a request, and passes to `send` whatever must go up now.
    pub fn offer(&mut self, mut request: Request, mut send: impl FnMut(Request)) {
        let key = &request.descriptor.key;
        match key.name {
            Name::Tensor(_) | Name::Unnamed | Name::Barrier | Name::Recall => {}
            Name::Set(_) | Name::Send(_) | Name::Receive(_) => return send(request),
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
                request.merge(held);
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
            self.may_hold = true;
        } else {
            *state = State::Unanswered(unanswered + request.count());
            send(request);
        }
    }

    /// Passes everything that is held to `send`, the oldest first.
    pub fn release(&mut self, send: impl FnMut(Request)) {
        if !std::mem::take(&mut self.may_hold) {
            return;
        }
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

    /// Says that a rank of the subtree leaves `set`. Requests on that set are not held any more.
    pub fn leave(&mut self, set: SetId, send: impl FnMut(Request)) {
        self.release(send);
        if set == SetId::WORLD {
            self.sets.clear();
        }
        self.sets.remove(&set);
    }

    /// Notes which requests a decision answers, as the decision passes on its way down.
    pub fn handle_decision(&mut self, decision: &Decision) {
        match decision {
            Decision::Run(batch) => {
                let count = batch.contributors.intersection(&self.subtree).len();
                batch.items.iter().for_each(|item| self.answer(&item.descriptor.key, count));
            }
            Decision::Control { ranks, descriptor, outcome, .. } => {
                let ours = ranks.intersection(&self.subtree);
                let key = &descriptor.key;
                self.answer(key, ours.len());
                if key.name == Name::Join {
                    self.joins.retain(|&(set, rank)| set != key.set || !ours.contains(rank));
                    self.joined = self.joins.iter().map(|&(_, rank)| rank).collect();
                } else if let Outcome::SetCreated(id) = outcome {
                    self.sets.insert(*id, ours);
                }
            }
            Decision::NcclComm(..) => {}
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
