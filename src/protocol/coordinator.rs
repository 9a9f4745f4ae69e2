//! Turns the requests of all ranks into one sequence of decisions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::clique::Cliques;
use super::fusion::Fusion;
use super::history::History;
use super::process_set::{Closed, Join, ProcessSet};
use super::turn::Turn;
use super::{
    Decision, Descriptor, Item, Key, Layout, Name, Policy, Rank, RankSet, Request, SetId, Verdict,
    stall, validate,
};
use crate::error::{Error, Result, error};

/// With nothing decided for this long and every rank blocked, the job is taken to be deadlocked. It
/// is only a warning, because another thread of some rank may yet submit something.
const DEADLOCK: Duration = Duration::from_millis(750);

pub(super) struct Coordinator {
    layout: Arc<Layout>,
    policy: Policy,
    /// A set comes after the one that it was made from.
    sets: BTreeMap<SetId, ProcessSet>,
    newest_set: SetId,
    pub decisions: Fusion,
    pub cliques: Cliques,
    /// When a turn last closed.
    progress: Duration,
    /// The rank whose news is being handled, and so the one that closes turns.
    last: Rank,
    quiet_until: Duration,
    history: History,
    /// When each rank last said that it was blocked. Emptied by progress.
    blocked: HashMap<Rank, Duration>,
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
            cliques: Cliques::default(),
            progress: Duration::ZERO,
            last: 0,
            quiet_until: Duration::ZERO,
            history: History::default(),
            blocked: HashMap::default(),
            is_deadlock_known: false,
        }
    }

    /// Fails only for a request that no correct member sends.
    pub fn request(&mut self, request: Request, now: Duration) -> Result<()> {
        let (rank, descriptor) = (request.rank, request.descriptor.clone());
        let Key { set: id, name } = &descriptor.key;
        self.last = rank;
        let set = self.sets.get_mut(id).filter(|set| {
            set.participants(name).contains(rank)
                && set.participants(name).includes(&request.earlier)
                && !set.left.contains(rank)
                && !matches!(name, Name::Set(ranks) if !ranks.difference(&set.ranks).is_empty())
        });
        let Some(set) = set else {
            return Err(error!(
                System,
                "rank {rank} sent {descriptor} for a process set that it is not in"
            ));
        };
        if *name == Name::Join {
            self.family(*id).for_each(|set| set.join(Join { rank, on: *id, at: now }));
            self.review(*id, now);
        } else if let Some(closed) = set.add(request, now) {
            self.decide(closed, now);
            self.drain(&descriptor.key, now);
            self.release_cliques(*id);
        }
        Ok(())
    }

    pub fn leave(&mut self, rank: Rank, id: SetId, now: Duration) {
        self.last = rank;
        self.family(id)
            .filter(|set| set.ranks.contains(rank))
            .for_each(|set| set.left.insert(rank));
        self.review(id, now);
    }

    pub fn blocked(&mut self, rank: Rank, now: Duration) {
        self.blocked.insert(rank, now);
    }

    /// Returns a warning about stalled operations when one is due, and fails at the stall timeout.
    pub fn check_stalls(&mut self, now: Duration) -> Result<Option<String>> {
        let Some(world) = self.sets.get(&SetId::WORLD) else { return Ok(None) };
        let staying = world.ranks.difference(&world.left);
        let report = |limit| {
            let stalls = stall::report(&self.sets, &self.layout, now, self.progress, limit)?;
            Some(format!("{stalls}. {}", self.history.describe(&self.sets, &staying)))
        };
        if let Some(report) = report(self.policy.stall_timeout) {
            return Err(error!(
                Stalled,
                "the job has stalled: {report}. All ranks must submit the same names. If ranks have \
                 different numbers of batches, call join() after the last one. If the wait is \
                 expected, raise RINGFUSE_STALL_TIMEOUT"
            ));
        }
        let is_blocked = |rank| self.blocked.get(&rank).is_some_and(|&said| now - said < DEADLOCK);
        let is_deadlock = !self.is_deadlock_known
            && self.policy.stall_warning != Duration::MAX
            && now - self.progress >= DEADLOCK
            && staying.iter().all(is_blocked);
        let warning = if is_deadlock {
            report(Duration::ZERO)
                .map(|report| format!("every rank is waiting for another: {report}"))
        } else {
            (now >= self.quiet_until).then(|| report(self.policy.stall_warning)).flatten()
        };
        if warning.is_some() {
            self.is_deadlock_known |= is_deadlock;
            self.quiet_until = now.saturating_add(self.policy.stall_warning);
        }
        Ok(warning)
    }

    /// The set and all that were made from it.
    fn family(&mut self, id: SetId) -> impl Iterator<Item = &mut ProcessSet> {
        self.sets.range_mut(id..).map(|(_, set)| set).filter(move |set| set.lineage.contains(&id))
    }

    /// Closes whatever has nobody left to wait for, after a rank has joined or left the set `id`.
    fn review(&mut self, id: SetId, now: Duration) {
        let family: Vec<SetId> = self.family(id).map(|set| set.lineage[0]).collect();
        // A join that cannot finish must not stand in for its rank, which is about to go on.
        for &id in &family {
            if let Some(Closed::Abandoned(ranks, gone)) = self.sets[&id].close_join() {
                let error = self.abandoned(&Descriptor::control(id, Name::Join), &gone);
                self.end_join(id, ranks, Verdict::Failed(error), now);
            }
        }
        let mut open: Vec<_> = (self.family(id).flat_map(|set| set.open_turns()))
            .map(|(turn, _)| (turn.since, turn.descriptor.clone()))
            .collect();
        open.sort_by_key(|(since, _)| *since);
        for (_, descriptor) in open {
            self.drain(&descriptor.key, now);
        }
        // A join outlives what rests on it: the turns above, and the joins of subsets.
        for &id in family.iter().rev() {
            if let Some(Closed::Complete(ranks)) = self.sets[&id].close_join() {
                let last = self.sets[&id].last_rank();
                self.end_join(id, ranks, Verdict::Joined { last }, now);
            }
        }
        family.into_iter().for_each(|id| self.release_cliques(id));
        self.sets.retain(|_, set| set.left != set.ranks);
    }

    /// A rank that has left waits for its cliques to be dissolved, after its last operation.
    fn release_cliques(&mut self, id: SetId) {
        let set = &self.sets[&id];
        if !set.left.is_empty() {
            self.cliques.release(
                id,
                &set.left,
                |rank| !set.has_request_of(rank),
                &mut self.decisions,
            );
        }
    }

    fn end_join(&mut self, id: SetId, ranks: RankSet, verdict: Verdict, now: Duration) {
        let descriptor = Descriptor::control(id, Name::Join);
        self.advance(&descriptor, &ranks, now);
        self.decisions.push(Decision::Settle { ranks, descriptor, verdict, last: self.last });
        self.family(id).for_each(|set| set.unjoin(id));
    }

    fn advance(&mut self, descriptor: &Arc<Descriptor>, ranks: &RankSet, now: Duration) {
        self.history.note(descriptor, ranks);
        self.blocked.clear();
        (self.progress, self.is_deadlock_known) = (now, false);
    }

    fn drain(&mut self, key: &Key, now: Duration) {
        while let Some(closed) =
            self.sets.get_mut(&key.set).and_then(|set| set.close_turn(&key.name))
        {
            self.decide(closed, now);
        }
    }

    fn decide(&mut self, closed: Closed<Turn>, now: Duration) {
        let (Closed::Complete(turn) | Closed::Abandoned(turn, _)) = &closed;
        self.advance(&turn.descriptor, &turn.arrived, now);
        let (verdict, turn) = match closed {
            Closed::Abandoned(turn, gone) => {
                (Verdict::Failed(self.abandoned(&turn.descriptor, &gone)), turn)
            }
            Closed::Complete(mut turn) => match self.accept(&mut turn) {
                Ok(None) => return,
                Ok(Some(verdict)) => (verdict, turn),
                Err(error) => (Verdict::Failed(error), turn),
            },
        };
        self.decisions.push(Decision::Settle {
            ranks: turn.arrived,
            descriptor: turn.descriptor,
            verdict,
            last: self.last,
        });
    }

    /// Queues a complete turn's data, or returns its verdict if it has no data.
    fn accept(&mut self, turn: &mut Turn) -> Result<Option<Verdict>> {
        validate::agreement(turn)?;
        let (extents, devices) = turn.take_details();
        let descriptor = &turn.descriptor;
        let set = self.sets.get_mut(&descriptor.key.set).expect("a set outlives its turns");
        validate::presence(
            descriptor,
            &extents,
            set.participants(&descriptor.key.name),
            &turn.arrived,
        )?;
        match &descriptor.key.name {
            Name::Barrier | Name::Join => Ok(Some(Verdict::Released)),
            Name::Set(ranks) => {
                self.newest_set.0 += 1;
                let subset = set.subset(self.newest_set, ranks.clone());
                self.sets.insert(self.newest_set, subset);
                Ok(Some(Verdict::SetMade(self.newest_set)))
            }
            Name::Tensor(_) => {
                let bytes = validate::size(descriptor, &extents)?;
                set.note_contributors(&turn.arrived);
                let item = Item { descriptor: descriptor.clone(), extents, last: self.last };
                let contributors = std::mem::take(&mut turn.arrived);
                let clique = devices.map(|devices| {
                    self.cliques.choose(
                        descriptor.key.set,
                        &contributors,
                        devices,
                        &mut self.decisions,
                    )
                });
                self.decisions.fuse(&set.ranks, contributors, clique, item, bytes);
                Ok(None)
            }
        }
    }

    fn abandoned(&self, descriptor: &Descriptor, gone: &RankSet) -> Error {
        let exited = self.sets.get(&SetId::WORLD).is_none_or(|world| world.left.intersects(gone));
        error!(
            PeerExited,
            "{descriptor} cannot finish: {} {} {}. If ranks have different numbers of batches, \
             call join() on every rank after its last one",
            self.layout.describe_ranks(gone),
            gone.verb("has", "have"),
            if exited { "exited" } else { "closed this process set" },
        )
    }
}
