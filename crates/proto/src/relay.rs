//! A relay merges the requests of its subtree, so that the coordinator's work does not grow with the
//! number of ranks. For example, a host with 8 ranks sends one request for each tensor, not 8.
//!
//! An operation cannot run before all its ranks have asked for it, so the relay loses nothing by
//! holding requests until the last one of its subtree comes. Holding is only an optimisation. The relay
//! sends everything that it holds at each tick, so that stalls are reported, and before it passes on a
//! join or a leave, which must not overtake a request.
//!
//! A bucket and a single request may be for the same call. So on a process set that has both open at once,
//! the relay holds neither until all have been answered.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};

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

/// How the subtree's open calls on one process set have been requested.
#[derive(Default)]
enum Mode {
    /// One by one. Their keys have a [`State`].
    #[default]
    Single,
    /// In buckets that are the same on all ranks. These merged requests are being held, the oldest first.
    Buckets(VecDeque<Request>),
    /// In any other way.
    Mixed,
}

#[derive(Default)]
struct Set {
    /// The subtree's ranks in the set.
    ranks: RankSet,
    /// The named and unnamed calls of all these ranks that have no answer yet.
    open_calls: usize,
    mode: Mode,
}

pub(crate) struct Relay {
    subtree: RankSet,
    /// A set is removed when one of the subtree's ranks leaves it.
    sets: BTreeMap<SetId, Set>,
    joins: Vec<(SetId, Rank)>,
    joined: RankSet,
    keys: HashMap<Key, State>,
    offers: u64,
    /// Whether a request has been held since the last release.
    may_hold: bool,
}

impl Relay {
    pub fn new(subtree: RankSet) -> Self {
        let sets = [(SetId::WORLD, Set { ranks: subtree.clone(), ..Set::default() })].into();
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
            Name::Bucket => return self.offer_bucket(request, send),
            Name::Tensor(_) | Name::Unnamed => {
                if let Some(set) = self.sets.get_mut(&key.set) {
                    set.open_calls += request.count();
                    if !matches!(set.mode, Mode::Single) {
                        self.mix(key.set, &mut send);
                        return send(request);
                    }
                }
            }
            Name::Barrier | Name::Recall => {}
            Name::Set(_) | Name::Send(_) | Name::Receive(_) | Name::Close => return send(request),
            Name::Join => {
                self.joins.push((key.set, request.rank));
                self.joined.insert(request.rank);
                self.release(&mut send);
                return send(request);
            }
        }
        self.offers += 1;
        let expected = self.sets.get(&key.set).map(|set| &set.ranks);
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

    fn offer_bucket(&mut self, mut request: Request, mut send: impl FnMut(Request)) {
        let id = request.descriptor.key.set;
        let (Some(set), Some(bucket)) = (self.sets.get_mut(&id), request.descriptor.bucket())
        else {
            return send(request);
        };
        if set.open_calls == 0 {
            set.mode = Mode::Buckets(VecDeque::new());
        }
        set.open_calls += request.count() * bucket.items().len();
        // The ranks of a merged request must all be at the same bucket.
        let ranks = request.ranks();
        if let Mode::Buckets(held) = &mut set.mode
            && !set.ranks.intersects(&self.joined)
        {
            let place = held.partition_point(|it| it.ranks().includes(&ranks));
            let is_same = |it: &Request| {
                it.descriptor == request.descriptor && !it.ranks().intersects(&ranks)
            };
            if held.get(place).is_none_or(is_same) {
                held.remove(place).into_iter().for_each(|earlier| request.merge(earlier));
                held.insert(place, request);
                return held.pop_front_if(|it| it.ranks() == set.ranks).into_iter().for_each(send);
            }
        }
        self.mix(id, &mut send);
        send(request);
    }

    /// Stops holding the calls of a set, until all that are open have been answered.
    fn mix(&mut self, id: SetId, mut send: impl FnMut(Request)) {
        let Some(set) = self.sets.get_mut(&id) else { return };
        match std::mem::replace(&mut set.mode, Mode::Mixed) {
            Mode::Single => {
                self.release_single(&mut send);
                self.keys.retain(|key, _| key.set != id || !is_call(&key.name));
            }
            Mode::Buckets(held) => held.into_iter().for_each(send),
            Mode::Mixed => {}
        }
    }

    /// Passes everything that is held to `send`, the oldest first.
    pub fn release(&mut self, mut send: impl FnMut(Request)) {
        for set in self.sets.values_mut() {
            if let Mode::Buckets(held) = &mut set.mode
                && !held.is_empty()
            {
                held.drain(..).for_each(&mut send);
                set.mode = Mode::Mixed;
            }
        }
        self.release_single(send);
    }

    fn release_single(&mut self, send: impl FnMut(Request)) {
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
                self.answer(batch.items.iter().map(|item| &item.descriptor.key), count);
            }
            Decision::Control { ranks, descriptor, outcome, .. } => {
                let ours = ranks.intersection(&self.subtree);
                let key = &descriptor.key;
                self.answer([key].into_iter(), ours.len());
                if key.name == Name::Join {
                    self.joins.retain(|&(set, rank)| set != key.set || !ours.contains(rank));
                    self.joined = self.joins.iter().map(|&(_, rank)| rank).collect();
                } else if let Outcome::SetCreated(id) = outcome {
                    self.sets.insert(*id, Set { ranks: ours, ..Set::default() });
                }
            }
            Decision::NcclComm(..) => {}
        }
    }

    /// Notes that `count` ranks have their answer for each of the keys, which are all of one sort and set.
    fn answer<'a>(&mut self, keys: impl ExactSizeIterator<Item = &'a Key> + Clone, count: usize) {
        if let Some(first) = keys.clone().next().filter(|key| is_call(&key.name))
            && let Some(set) = self.sets.get_mut(&first.set)
        {
            set.open_calls = set.open_calls.saturating_sub(count * keys.len());
            let was_single = matches!(set.mode, Mode::Single);
            if set.open_calls == 0 {
                set.mode = Mode::Single;
            }
            if !was_single {
                return;
            }
        }
        keys.for_each(|key| self.answer_key(key, count));
    }

    fn answer_key(&mut self, key: &Key, count: usize) {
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

/// Whether a bucket could hold a call of this name.
fn is_call(name: &Name) -> bool {
    matches!(name, Name::Tensor(_) | Name::Unnamed)
}
