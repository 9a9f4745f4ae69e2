//! The coordinator, which runs on member 0. It collects the requests of all ranks into rounds, and
//! makes one sequence of decisions from the rounds that are complete.

mod stalls;
mod transfers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

pub(crate) use self::stalls::Alarm;
use crate::back_pressure::Backlogs;
use crate::fusion::Fusion;
use crate::mailbox::Awaited;
use crate::nccl_comm::{Fit, NcclComms};
use crate::process_set::{Closed, Join, ProcessSet};
use crate::round::Round;
use crate::{
    Backlog, Batch, Bucket, CommCommand, Decision, Descriptor, Failure, Items, Key, LaunchMode,
    Layout, LeaveCause, Name, Outcome, Policy, Rank, RankSet, Request, SetId, Signature, Verdict,
    Vote, failure, validate,
};

pub(crate) struct Coordinator {
    layout: Arc<Layout>,
    policy: Policy,
    /// A set has a higher number than the set that it was made from.
    sets: BTreeMap<SetId, ProcessSet>,
    newest_set: SetId,
    pub decisions: Fusion,
    pub backlogs: Backlogs,
    pub nccl_comms: NcclComms,
    /// When a round last closed.
    last_progress: Duration,
    /// When a rank last left the job.
    last_exit: Duration,
    /// The rank whose message is being handled. It is the last to arrive in any round that closes now.
    last: Rank,
    /// No stall warning is given before this time.
    next_warning: Duration,
    /// When each rank last said that it was blocked. Emptied whenever a round closes.
    blocked: HashMap<Rank, Duration>,
    /// The oldest transfer that each rank awaits. Emptied whenever a round closes.
    awaited: HashMap<Rank, Awaited>,
    is_deadlock_known: bool,
}

impl Coordinator {
    pub fn new(layout: Arc<Layout>, policy: Policy) -> Self {
        Self {
            sets: [(SetId::WORLD, ProcessSet::world(layout.size()))].into(),
            layout,
            policy,
            newest_set: SetId::WORLD,
            decisions: Fusion::new(policy.fusion_threshold),
            backlogs: Backlogs::default(),
            nccl_comms: NcclComms::default(),
            last_progress: Duration::ZERO,
            last_exit: Duration::ZERO,
            last: 0,
            next_warning: Duration::ZERO,
            blocked: HashMap::default(),
            awaited: HashMap::default(),
            is_deadlock_known: false,
        }
    }

    /// Adds a request to its round. This fails only for a request that no correct member sends.
    pub fn request(&mut self, request: Request, now: Duration) -> Result<(), Failure> {
        let (rank, descriptor) = (request.rank, request.descriptor.clone());
        let Key { set: id, name } = &descriptor.key;
        self.last = rank;
        let Some(set) = self.sets.get_mut(id).filter(|set| set.admits(&request)) else {
            return Err(self.bad_request(&request, "does not fit its process set"));
        };
        if !set.make_way_for(&request) {
            for item in descriptor.bucket().into_iter().flat_map(Bucket::items) {
                let descriptor = item.descriptor.clone();
                self.request(Request { descriptor, ..request.clone() }, now)?;
            }
        } else if set.would_count_twice(&request) {
            return Err(self.bad_request(&request, "counts a rank twice"));
        } else if let Some(cause) = set.failure.clone() {
            self.end(request.ranks(), request.descriptor, Outcome::Failed(cause));
        } else if *name == Name::Join {
            let sets = self.with_subsets(*id, |set| set.ranks.contains(rank));
            sets.iter().for_each(|&set| self.set(set).join(Join { rank, on: *id, at: now }));
            self.close_all(&sets, now);
        } else if name.is_transfer() {
            self.post(request, now);
            self.release_nccl_comms(*id);
        } else if let Some(closed) = set.add(request, now) {
            // A request is in one round only. So a further round can have closed only if it lacks a rank.
            let is_lacking = !set.are_all_active();
            self.decide(closed, now);
            if is_lacking {
                self.close_rounds(&descriptor.key, now);
                self.release_nccl_comms(*id);
            }
        }
        Ok(())
    }

    fn bad_request(&self, Request { rank, descriptor, .. }: &Request, why: &str) -> Failure {
        let who = self.layout.describe_rank(*rank);
        failure!(PeerLost, "{who} sent a bad message: its request for {descriptor} {why}")
    }

    /// Returns a warning if tensors that were sent to the rank are lost.
    pub fn leave(
        &mut self,
        rank: Rank,
        id: SetId,
        cause: LeaveCause,
        now: Duration,
    ) -> Option<String> {
        self.last = rank;
        if id == SetId::WORLD {
            self.last_exit = now;
        }
        if let (Some(set), LeaveCause::Panic) = (self.sets.get_mut(&id), &cause) {
            set.panicked.insert(rank);
        }
        // A set can be made after its ranks have left its parent, and is then forgotten only here.
        let is_affected = |set: &ProcessSet| set.id == id || !set.left.contains(rank);
        let sets = self.with_subsets(id, |set| set.ranks.contains(rank) && is_affected(set));
        for &id in &sets {
            let set = self.set(id);
            set.leave(rank);
            if let LeaveCause::Error(error) = &cause {
                set.first_error.get_or_insert((rank, error.clone()));
            }
        }
        let warning = self.fail_sends_to(rank, id, &sets);
        self.close_all(&sets, now);
        warning
    }

    /// Fails every open and every later operation of a process set. The other sets go on.
    pub fn fail_set(&mut self, id: SetId, cause: Failure, now: Duration) {
        let Some(set) = self.sets.get_mut(&id) else { return };
        let failed = Outcome::Failed(set.failure.insert(cause).clone());
        let (rounds, transfers) = (set.take_rounds(), set.mailbox.take_all());
        if let Some((ranks, _)) = set.joining() {
            self.end_join(id, ranks, failed.clone(), now);
        }
        for round in rounds {
            self.end(round.arrived, round.descriptor, failed.clone());
        }
        for posted in transfers {
            self.end_transfer(posted, failed.clone());
        }
        self.release_nccl_comms(id);
        self.note_progress(now);
    }

    pub fn has_failed(&self, id: SetId) -> bool {
        self.sets.get(&id).is_some_and(|set| set.failure.is_some())
    }

    /// Notes an operation that all ranks of the job have run without negotiating it.
    pub fn note_unnegotiated(&mut self, descriptor: &Descriptor, now: Duration) {
        self.note_progress(now);
        if descriptor.signature != Signature::Control
            && let Some(set) = self.sets.get_mut(&descriptor.key.set)
        {
            set.note_contributors(&RankSet::range(0..self.layout.size()));
        }
    }

    pub fn count_vote(&mut self, vote: Vote) -> Option<Verdict> {
        let set = self.sets.get_mut(&vote.plan.set).filter(|set| set.ranks.contains(vote.rank))?;
        set.votes.count(vote, &set.ranks)
    }

    pub fn note_own_backlog(&mut self, backlog: Backlog) {
        if self.backlogs.update(backlog.decisions) {
            self.decisions.reconsider();
        }
    }

    /// The next decision that is not held back.
    pub fn poll_decision(&mut self) -> Option<Decision> {
        self.decisions.pop(|decision| self.backlogs.admit(&self.layout, decision))
    }

    fn set(&mut self, id: SetId) -> &mut ProcessSet {
        self.sets.get_mut(&id).expect("the set exists")
    }

    /// The set `id` and every set that was made from it, directly or not, in the order of their numbers.
    /// A set that is not `wanted` is left out, together with the sets made from it.
    fn with_subsets(&self, id: SetId, wanted: impl Fn(&ProcessSet) -> bool) -> Vec<SetId> {
        let (mut found, mut unvisited) = (Vec::new(), vec![id]);
        while let Some(id) = unvisited.pop() {
            if let Some(set) = self.sets.get(&id).filter(|set| wanted(set)) {
                found.push(id);
                unvisited.extend(&set.subsets);
            }
        }
        found.sort_unstable();
        found
    }

    /// Closes every round and join that has no rank left to wait for, after a rank has joined or left
    /// these sets. Forgets the sets that all their ranks have left.
    fn close_all(&mut self, sets: &[SetId], now: Duration) {
        // A join fails if a rank has left. It must fail first: its ranks are about to become active
        // again, so no round may be completed without them.
        for &id in sets {
            if let Some(Closed::Abandoned(ranks, gone)) = self.sets[&id].close_join() {
                let error = self.abandoned(&Descriptor::control(id, Name::Join), &gone);
                self.end_join(id, ranks, Outcome::Failed(error), now);
            }
        }
        let mut open: Vec<_> = (sets.iter().flat_map(|id| self.sets[id].open_rounds()))
            .map(|(round, _)| (round.since, round.descriptor.clone()))
            .collect();
        open.sort_by_key(|(since, _)| *since);
        for (_, descriptor) in open {
            self.close_rounds(&descriptor.key, now);
        }
        for &id in sets {
            for name in self.sets[&id].mailbox.awaited() {
                self.fail_if_unmatchable(id, &name);
            }
        }
        // A join ends after everything that was completed without its ranks: the rounds above, and the
        // joins on subsets.
        for &id in sets.iter().rev() {
            if let Some(Closed::Complete(ranks)) = self.sets[&id].close_join() {
                let last = self.sets[&id].last_rank();
                self.end_join(id, ranks, Outcome::Joined { last }, now);
            }
        }
        for id in sets {
            self.release_nccl_comms(*id);
            if self.sets[id].left == self.sets[id].ranks {
                let parent = self.sets.remove(id).and_then(|set| set.parent);
                if let Some(parent) = parent.and_then(|parent| self.sets.get_mut(&parent)) {
                    parent.subsets.remove(id);
                }
            }
        }
    }

    /// Retires the NCCL communicators of ranks that have left the set and have no open request.
    /// Such a rank cannot exit before they are destroyed.
    fn release_nccl_comms(&mut self, id: SetId) {
        let set = &self.sets[&id];
        if !set.left.is_empty() {
            for comm in self.nccl_comms.release(id, &set.left, |rank| !set.has_request_of(rank)) {
                self.decisions.push(Decision::NcclComm(comm, CommCommand::Retire));
            }
        }
    }

    /// Answers the requests of `ranks` with an outcome that moves no data.
    fn end(&mut self, ranks: RankSet, descriptor: Arc<Descriptor>, outcome: Outcome) {
        self.decisions.push(Decision::Control { ranks, descriptor, outcome, last: self.last });
    }

    fn end_join(&mut self, id: SetId, ranks: RankSet, outcome: Outcome, now: Duration) {
        self.note_progress(now);
        self.end(ranks, Descriptor::control(id, Name::Join), outcome);
        self.with_subsets(id, |_| true).into_iter().for_each(|set| self.set(set).end_join_on(id));
    }

    /// Ends the wait of the ranks that have joined on the set, so that later rounds wait for them again.
    /// A rank that has joined on a parent of the set stays joined.
    fn recall(&mut self, id: SetId, active: &RankSet, now: Duration) -> Outcome {
        let set = self.set(id);
        let lowest = active.nth(0).expect("a round has a request");
        let outcome = Outcome::Recalled { by: set.ranks.position(lowest) };
        if let Some((joined, _)) = set.joining() {
            let recalled = joined.difference(active);
            self.end_join(id, joined, outcome.clone(), now);
            self.set(id).recalled = recalled;
        }
        outcome
    }

    fn note_progress(&mut self, now: Duration) {
        self.blocked.clear();
        self.awaited.clear();
        (self.last_progress, self.is_deadlock_known) = (now, false);
    }

    fn close_rounds(&mut self, key: &Key, now: Duration) {
        while let Some(closed) =
            self.sets.get_mut(&key.set).and_then(|set| set.close_round(&key.name))
        {
            self.decide(closed, now);
        }
    }

    fn decide(&mut self, closed: Closed<Round>, now: Duration) {
        self.note_progress(now);
        let (outcome, round) = match closed {
            Closed::Abandoned(round, gone) => {
                (Outcome::Failed(self.abandoned(&round.descriptor, &gone)), round)
            }
            Closed::Complete(mut round) => match self.accept(&mut round, now) {
                Ok(None) => return,
                Ok(Some(outcome)) => (outcome, round),
                Err(error) => (Outcome::Failed(error), round),
            },
        };
        self.end(round.arrived, round.descriptor, outcome);
    }

    /// Validates a complete round. Queues its data for a batch, or returns its outcome if it has none.
    fn accept(&mut self, round: &mut Round, now: Duration) -> Result<Option<Outcome>, Failure> {
        validate::agreement(round)?;
        let item = round.make_item(self.last);
        let Key { set: id, name } = &round.descriptor.key;
        let set = self.sets.get_mut(id).expect("a set outlives its rounds");
        validate::joined_ranks(
            &item.descriptor,
            &item.rows,
            set.participants(name),
            &round.arrived,
        )?;
        match name {
            Name::Send(_) | Name::Receive(_) | Name::Close => unreachable!("it has no round"),
            Name::Barrier | Name::Join => Ok(Some(Outcome::BarrierPassed)),
            Name::Recall => Ok(Some(self.recall(*id, &round.arrived, now))),
            Name::Unnamed if round.descriptor.signature == Signature::Control => {
                Ok(Some(Outcome::BarrierPassed))
            }
            Name::Set(ranks) => {
                self.newest_set.0 += 1;
                let subset = set.subset(self.newest_set, ranks.clone());
                self.sets.insert(self.newest_set, subset);
                Ok(Some(Outcome::SetCreated(self.newest_set)))
            }
            Name::Tensor(_) | Name::Unnamed | Name::Bucket => {
                let bytes = validate::size(&item)?;
                if *name != Name::Bucket {
                    validate::parts(round, item.signature().0, &set.ranks)?;
                    validate::capacities(&item, round, &set.ranks)?;
                }
                let launch = validate::launch_mode(round, &set.ranks)?;
                set.note_contributors(&round.arrived);
                let fit = if launch == LaunchMode::Ahead { Fit::Largest } else { Fit::Smallest };
                let order = |comm, command| self.decisions.push(Decision::NcclComm(comm, command));
                let choose =
                    |devices| self.nccl_comms.choose(*id, &round.arrived, devices, fit, order);
                let nccl_comm = round.devices().map(choose);
                self.decisions.fuse(Batch {
                    set: set.ranks.clone(),
                    contributors: std::mem::take(&mut round.arrived),
                    nccl_comm,
                    launch,
                    items: Items([item].into()),
                    bytes,
                });
                Ok(None)
            }
        }
    }

    fn abandoned(&self, descriptor: &Descriptor, gone: &RankSet) -> Failure {
        let id = descriptor.key.set;
        let advice = match self.describe_fault(id, gone) {
            Some(_) => "",
            None => {
                ". If ranks have different numbers of batches, call join() on every rank after its last one"
            }
        };
        let departure = self.describe_departure(id, gone);
        failure!(PeerExited, "{descriptor} cannot finish: {departure}{advice}")
    }

    /// Names those of `gone` that have left because of a panic or an error, if there are any.
    fn describe_fault(&self, id: SetId, gone: &RankSet) -> Option<String> {
        let set = self.sets.get(&id)?;
        let panicked = set.panicked.intersection(gone);
        if !panicked.is_empty() {
            return Some(format!("{} panicked", self.layout.describe_ranks(&panicked)));
        }
        let (rank, error) = set.first_error.as_ref().filter(|(rank, _)| gone.contains(*rank))?;
        Some(format!("{} has left after an error: {error}", self.layout.describe_rank(*rank)))
    }

    /// For example `rank 3 (node-b, pid 4711) has exited`. If some ranks have left because of a fault,
    /// only those are named, because the others may have left as a result.
    fn describe_departure(&self, id: SetId, gone: &RankSet) -> String {
        if let Some(fault) = self.describe_fault(id, gone) {
            return fault;
        }
        let exited = self.sets.get(&SetId::WORLD).is_none_or(|world| world.left.intersects(gone));
        let what = if exited { "exited" } else { "closed this process set" };
        format!("{} {} {what}", self.layout.describe_ranks(gone), gone.verb("has", "have"))
    }
}
