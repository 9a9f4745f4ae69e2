//! Random jobs under random schedules: uneven epochs on the whole job and on a process set, with
//! several ranks for each member, requests behind dropped handles, and tiny dictionaries.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use ringfuse_proto::{
    Decision, Descriptor, Kind, LeaveCause, Message, Name, Outcome, Policy, Rank, RankSet, SetId,
};

use super::cluster::{Cluster, POLICY, State};
use super::tensor;

/// The only set that a job makes.
const SUBSET: SetId = SetId(1);

enum Action {
    Control(Name),
    /// An allgather whose row count is its step, which shows what it was matched with.
    Gather {
        set: SetId,
        name: usize,
        step: usize,
    },
    WaitForAll,
    Leave,
}

struct Job {
    cluster: Cluster,
    scripts: Vec<VecDeque<Action>>,
    submitted: Vec<usize>,
    /// For each set and step, the ranks that take it.
    expected: BTreeMap<(SetId, usize), RankSet>,
    threshold: usize,
}

impl Job {
    fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let members: Vec<_> =
            (0..rng.usize(1..=8)).map(|_| (rng.usize(..3), rng.usize(1..=2))).collect();
        let threshold = [0, 60, 1000][rng.usize(..3)];
        let dictionary =
            [1, 2 * tensor(SUBSET, "0", Kind::Allgather, &[]).footprint(), 1 << 20][rng.usize(..3)];
        let cluster = Cluster::new(
            &members,
            Policy { fusion_threshold: threshold, ..POLICY },
            dictionary,
            seed,
        );
        let size = cluster.layout.size();
        let subset: RankSet = (0..size).filter(|_| rng.bool()).collect();
        let (epochs, names) = (rng.usize(1..=3), rng.usize(1..=4));
        let mut expected = BTreeMap::<_, RankSet>::new();
        let mut script = |rank| {
            let mut script = VecDeque::new();
            let sets =
                if subset.contains(rank) { &[SetId::WORLD, SUBSET][..] } else { &[SetId::WORLD] };
            if subset.contains(rank) {
                script.extend([Action::Control(Name::Set(subset.clone())), Action::WaitForAll]);
            }
            for epoch in 0..epochs {
                for step in (epoch * 4..).take(rng.usize(..=4)) {
                    sets.iter()
                        .for_each(|&set| expected.entry((set, step)).or_default().insert(rank));
                    let gathers = sets.iter().flat_map(|&set| {
                        (0..names).map(move |name| Action::Gather { set, name, step })
                    });
                    let mut gathers: Vec<_> =
                        gathers.chain([Action::Control(Name::Barrier)]).collect();
                    rng.shuffle(&mut gathers);
                    script.extend(
                        gathers.into_iter().chain(rng.bool().then_some(Action::WaitForAll)),
                    );
                }
                script.push_back(Action::Control(Name::Join));
                // A rank may also close while its last join is pending.
                script.extend((epoch + 1 < epochs || rng.bool()).then_some(Action::WaitForAll));
            }
            script.extend([Action::Leave, Action::WaitForAll]);
            script
        };
        Self {
            scripts: (0..size).map(&mut script).collect(),
            cluster,
            submitted: vec![0; size],
            expected,
            threshold,
        }
    }

    fn act(&mut self, rank: Rank) {
        let cluster = &mut self.cluster;
        let member = cluster.layout.member_of(rank);
        let answered = |decision: &Decision| {
            if let Decision::Run(batch) = decision { batch.items.len() } else { 1 }
        };
        let is_waiting =
            cluster.decided[rank].iter().map(answered).sum::<usize>() < self.submitted[rank];
        let is_ready = |action: &mut Action| {
            cluster.states[member] == State::Running
                && !(matches!(action, Action::WaitForAll) && is_waiting)
        };
        match self.scripts[rank].pop_front_if(is_ready) {
            Some(Action::Control(name)) => {
                cluster.submit(rank, &Descriptor::control(SetId::WORLD, name), &[])
            }
            Some(Action::Gather { set, name, step }) => {
                cluster.submit(rank, &tensor(set, &name.to_string(), Kind::Allgather, &[]), &[step])
            }
            Some(Action::Leave) => {
                return cluster.nodes[member].leave(
                    rank,
                    SetId::WORLD,
                    LeaveCause::Close,
                    cluster.now,
                );
            }
            Some(Action::WaitForAll)
                if cluster.layout.members()[member]
                    .ranks
                    .clone()
                    .all(|rank| self.scripts[rank].is_empty()) =>
            {
                return cluster.nodes[member].retire();
            }
            Some(Action::WaitForAll) | None => return,
        }
        self.submitted[rank] += 1;
    }

    /// Returns whether all members have stopped.
    fn run(&mut self, steps: usize) -> bool {
        (0..steps).any(|_| {
            let rank = self.cluster.rng.usize(..self.scripts.len());
            self.act(rank);
            self.cluster.step();
            !self.cluster.states.contains(&State::Running)
        })
    }

    fn check_decisions(&self, seed: u64) {
        let decided = &self.cluster.decided;
        for (a, b) in (0..decided.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let shared = |one: Rank, other: Rank| {
                decided[one].iter().filter(move |decision| decision.ranks().contains(other))
            };
            assert!(
                shared(a, b).zip(shared(b, a)).all(|(x, y)| x == y),
                "seed {seed}: ranks {a} and {b} differ in order"
            );
        }
        for decisions in decided {
            let mut latest_steps = std::collections::HashMap::new();
            for decision in decisions {
                let Decision::Run(batch) = decision else {
                    assert!(
                        !matches!(decision, Decision::Control { outcome: Outcome::Failed(_), .. }),
                        "seed {seed}: {decision:?}"
                    );
                    continue;
                };
                let bytes: usize = batch.items.iter().flat_map(|item| &item.rows).sum();
                assert!(
                    batch.items.len() == 1 || (self.threshold > 0 && bytes <= self.threshold),
                    "seed {seed}: {batch:?}"
                );
                for item in &batch.items {
                    let (key, step) = (&item.descriptor.key, item.rows[0]);
                    assert_eq!(
                        item.rows[..],
                        vec![step; batch.contributors.len()],
                        "seed {seed}: steps were mixed"
                    );
                    assert_eq!(batch.contributors, self.expected[&(key.set, step)], "seed {seed}");
                    assert!(
                        latest_steps.insert(key, step) < Some(step),
                        "seed {seed}: rounds are out of order"
                    );
                }
            }
        }
    }
}

/// The first messages of a job, of all its links.
pub fn messages(seed: u64) -> Vec<Message> {
    let mut job = Job::new(seed);
    job.cluster.log = Some(Vec::new());
    job.run(1000);
    job.cluster.log.unwrap()
}

#[test]
fn every_schedule_gives_one_order_and_a_clean_end() {
    for seed in 0..1500 {
        let mut job = Job::new(seed);
        assert!(job.run(200_000), "seed {seed} hangs");
        assert!(
            job.cluster.states.iter().all(|state| *state == State::Ended(Ok(()))),
            "seed {seed}: {:?}",
            job.cluster.states
        );
        assert!(job.scripts.iter().all(VecDeque::is_empty), "seed {seed}");
        job.check_decisions(seed);
    }
}

/// Returns how many members failed. A member that is cut off is, to the others, one that is frozen.
fn inject(seed: u64, step: usize, victim: usize, is_killed: bool) -> usize {
    let mut job = Job::new(seed);
    job.run(step);
    let victim = victim % job.cluster.nodes.len();
    if is_killed {
        job.cluster.kill(victim);
    } else {
        job.cluster.states[victim] = State::Frozen;
        job.run(2000);
        job.cluster.pass(POLICY.peer_timeout.as_secs() + 1);
    }
    assert!(job.run(200_000), "seed {seed} hangs after step {step}");
    job.check_decisions(seed);
    let causes = job.cluster.states.iter().filter_map(|state| match state {
        State::Ended(Err(cause)) => Some(&cause.message),
        _ => None,
    });
    let name = job.cluster.layout.describe(victim);
    causes
        .inspect(|cause| assert!(cause.starts_with(&name), "seed {seed}, step {step}: {cause}"))
        .count()
}

#[test]
fn a_member_that_dies_or_freezes_in_any_job_is_named_by_all_who_need_it() {
    let inject = |seed: u64| {
        let rng = &mut Rng::with_seed(!seed);
        inject(seed, rng.usize(..1000), rng.usize(..), rng.bool())
    };
    assert!((0..1500).map(inject).sum::<usize>() > 1000);
}

#[test]
fn every_member_is_named_if_it_dies_or_freezes_at_every_step() {
    // The first job that has a relay, and takes a few hundred steps.
    let fits = |&seed: &u64| {
        let mut job = Job::new(seed);
        let has_relay =
            (1..job.cluster.nodes.len()).any(|member| job.cluster.layout.parent(member) != Some(0));
        job.cluster.nodes.len() == 4 && has_relay && !job.run(300) && job.run(400)
    };
    let (seed, mut failures) = ((0..).find(fits).unwrap(), 0);
    for (step, victim) in (0..700).flat_map(|step| (0..4).map(move |victim| (step, victim))) {
        failures += inject(seed, step, victim, true) + inject(seed, step, victim, false);
    }
    assert!(failures > 300 * 4 * 2);
}
