//! A member's [`Planner`]s: one for each of its ranks on each process set. Callers run them, under the
//! inbox's lock, so a call that is held wakes no thread.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use proto::{BucketSizes, Descriptor, Outgoing, Planner, Rank, RankArgs, SetId, Verdict};

use super::Operation;
use super::command::Command;

type Commands = VecDeque<Command>;

pub(super) struct Planners {
    /// `None` if plans are turned off.
    sizes: Option<BucketSizes>,
    all: BTreeMap<(Rank, SetId), Planner<Operation>>,
    /// The planners that are in a burst.
    in_burst: Vec<(Rank, SetId)>,
}

impl Planners {
    pub fn new(sizes: Option<BucketSizes>) -> Self {
        Self { sizes, all: BTreeMap::new(), in_burst: Vec::new() }
    }

    pub fn has_bursts(&self) -> bool {
        !self.in_burst.is_empty()
    }

    /// Whether an asynchronous call goes to [`add`](Self::add).
    #[inline]
    pub fn takes(&self, descriptor: &Descriptor, args: &RankArgs) -> bool {
        self.sizes.is_some() && Planner::<Operation>::takes(descriptor, args)
    }

    #[inline]
    pub fn add(
        &mut self,
        rank: Rank,
        descriptor: &Arc<Descriptor>,
        device: Option<u16>,
        operation: Operation,
        commands: &mut Commands,
    ) {
        let id = (rank, descriptor.key.set);
        let new = || Planner::new(rank, self.sizes.expect("plans are on"));
        let planner = self.all.entry(id).or_insert_with(new);
        let was_in_burst = planner.is_in_burst();
        planner.add(descriptor, device, operation, &mut sender(commands));
        match (was_in_burst, planner.is_in_burst()) {
            (false, true) => self.in_burst.push(id),
            (true, false) => self.in_burst.retain(|other| *other != id),
            _ => {}
        }
    }

    /// Other ranks go on with theirs, because each may have a thread of its own.
    pub fn end_bursts(&mut self, rank: Rank, commands: &mut Commands) {
        self.for_each_burst(|id, planner| {
            if id == rank {
                planner.end_burst(&mut sender(commands));
            }
        });
    }

    pub fn handle_tick(&mut self, commands: &mut Commands) {
        self.for_each_burst(|_, planner| planner.handle_tick(&mut sender(commands)));
    }

    pub fn handle_verdict(&mut self, verdict: &Verdict, commands: &mut Commands) {
        let concerned = self.all.iter_mut().filter(|((_, set), _)| *set == verdict.plan.set);
        concerned.for_each(|(_, planner)| planner.handle_verdict(verdict, &mut sender(commands)));
    }

    /// Leaving the job covers every process set, and no vote may follow it.
    pub fn leave(&mut self, rank: Rank, set: SetId, commands: &mut Commands) {
        self.end_bursts(rank, commands);
        self.all.retain(|id, _| id.0 != rank || (id.1 != set && set != SetId::WORLD));
    }

    /// Forgets all plans, and returns the calls that were held.
    pub fn clear(&mut self) -> Vec<Operation> {
        self.in_burst.clear();
        std::mem::take(&mut self.all).into_values().flat_map(Planner::into_held).collect()
    }

    fn for_each_burst(&mut self, mut visit: impl FnMut(Rank, &mut Planner<Operation>)) {
        self.in_burst.retain(|id| {
            let planner = self.all.get_mut(id).expect("a planner outlives its burst");
            visit(id.0, planner);
            planner.is_in_burst()
        });
    }
}

fn sender(commands: &mut Commands) -> impl FnMut(Outgoing<Operation>) {
    |outgoing| commands.push_back(outgoing.into())
}
