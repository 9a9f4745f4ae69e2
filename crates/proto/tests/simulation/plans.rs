//! Steps that repeat, with ranks that leave their plans at any point.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use fastrand::Rng;
use ringfuse_proto::{
    Decision, Descriptor, ErrorKind, Key, Kind, LeaveCause, Message, Name, Outcome, Policy,
    Purpose, Rank, RankSet, SetId,
};

use super::cluster::{Cluster, POLICY, State};
use super::{sum, tensor};

/// The only set that a job makes. It has all ranks.
const SUBSET: SetId = SetId(1);

#[derive(Clone)]
enum Action {
    Async(Arc<Descriptor>),
    Control(Name),
    Poll,
    WaitForAll,
    Leave,
}

/// What becomes of a round: its contributors, and whether they agree.
type Round = (RankSet, bool);
type OpenCalls = HashMap<Key, VecDeque<Arc<Descriptor>>>;

struct Job {
    cluster: Cluster,
    scripts: Vec<VecDeque<Action>>,
    has_ticks: bool,
    /// For each key, its rounds in their order.
    expected: HashMap<Key, Vec<Round>>,
    /// For each rank, its calls that have no answer yet, and how many of its decisions have been checked.
    open: Vec<(OpenCalls, usize)>,
    answers: Vec<HashMap<Key, Vec<Round>>>,
    planned: usize,
}

fn random_call(rng: &mut Rng, name: usize) -> Arc<Descriptor> {
    let set = if rng.usize(..4) == 0 { SUBSET } else { SetId::WORLD };
    let named = tensor(set, &name.to_string(), sum_kind(), &[rng.usize(..60)]);
    let name = if rng.usize(..3) == 0 { Name::Unnamed } else { named.key.name.clone() };
    Arc::new(Descriptor { key: Key { set, name }, signature: named.signature.clone() })
}

fn sum_kind() -> Kind {
    Kind::Allreduce(ringfuse_proto::ReduceOp::Sum.into())
}

fn with_other_shape(call: &Descriptor) -> Arc<Descriptor> {
    Arc::new(Descriptor { key: call.key.clone(), signature: sum("", 99).signature.clone() })
}

/// One rank's form of a step whose calls all ranks make.
fn own_step(calls: &[Arc<Descriptor>], rng: &mut Rng, odds: usize) -> Vec<Action> {
    let mut calls = calls.to_vec();
    let [here, there] = [(); 2].map(|()| rng.usize(..calls.len()));
    if rng.usize(..odds) == 0 {
        calls.swap(here, there);
    }
    if rng.usize(..2 * odds) == 0 {
        calls[here] = with_other_shape(&calls[here]);
    }
    let mut actions = Vec::from_iter(calls.into_iter().map(Action::Async));
    if rng.usize(..odds) == 0 {
        actions.insert(there, Action::Poll);
    }
    // Without a wait, the rank runs ahead, as it does if it drops its handles.
    actions.push(if rng.usize(..odds.min(4)) == 0 { Action::Poll } else { Action::WaitForAll });
    actions
}

impl Job {
    fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let members: Vec<_> =
            (0..rng.usize(1..=7)).map(|_| (rng.usize(..3), rng.usize(1..=2))).collect();
        let policy = Policy { fusion_threshold: [60, 150, 1000][rng.usize(..3)], ..POLICY };
        let cluster = Cluster::new(&members, policy, [1, 2000, 1 << 20][rng.usize(..3)], seed);
        let size = cluster.layout.size();
        let odds = size * [2, 10, 100][rng.usize(..3)];
        let start = [Action::Control(Name::Set(RankSet::range(0..size))), Action::WaitForAll];
        let mut scripts = vec![VecDeque::from(start); size];
        let mut expected = HashMap::<_, Vec<_>>::new();
        let mut usual: Vec<_> =
            (0..rng.usize(2..=9)).map(|name| random_call(rng, name % 7)).collect();
        for _epoch in 0..rng.usize(1..=2) {
            let mut by_key = HashMap::<Key, BTreeMap<Rank, Vec<Arc<Descriptor>>>>::new();
            let steps: Vec<_> = (0..size).map(|_| rng.usize(11..=14)).collect();
            for step in 0..14 {
                let mut calls = usual.clone();
                match rng.usize(..24) {
                    0 => calls.truncate(rng.usize(1..=calls.len())),
                    1 => calls.insert(rng.usize(..=calls.len()), random_call(rng, 7)),
                    2 => usual.push(random_call(rng, 8)),
                    _ => {}
                }
                for rank in (0..size).filter(|&rank| step < steps[rank]) {
                    for action in own_step(&calls, rng, odds) {
                        if let Action::Async(call) = &action {
                            let by_rank = by_key.entry(call.key.clone()).or_default();
                            by_rank.entry(rank).or_default().push(call.clone());
                        }
                        scripts[rank].push_back(action);
                    }
                }
            }
            for (key, by_rank) in by_key {
                for round in 0..by_rank.values().map(Vec::len).max().unwrap() {
                    let calls =
                        by_rank.iter().filter_map(|(&rank, it)| Some((rank, it.get(round)?)));
                    let (ranks, calls): (Vec<_>, Vec<_>) = calls.unzip();
                    let do_agree = calls.iter().all(|call| *call == calls[0]);
                    let rounds = expected.entry(key.clone()).or_default();
                    rounds.push((ranks.into_iter().collect(), do_agree));
                }
            }
            for script in &mut scripts {
                script.extend([Action::Control(Name::Join), Action::WaitForAll]);
            }
        }
        scripts.iter_mut().for_each(|script| script.extend([Action::Leave, Action::WaitForAll]));
        let (open, answers) = (vec![Default::default(); size], vec![HashMap::new(); size]);
        Self { cluster, scripts, has_ticks: rng.bool(), expected, open, answers, planned: 0 }
    }

    /// Answers the rank's oldest calls, as an executor does.
    fn take_decisions(&mut self, rank: Rank) {
        let (open, checked) = &mut self.open[rank];
        for decision in &self.cluster.decided[rank][*checked..] {
            let mut answer = |call: &Descriptor, ranks: &RankSet, has_run: bool| {
                let own = open.get_mut(&call.key).and_then(VecDeque::pop_front).unwrap();
                assert!(!has_run || *own == *call);
                let answers = self.answers[rank].entry(call.key.clone()).or_default();
                answers.push((ranks.clone(), has_run));
            };
            match decision {
                Decision::Run(batch) => {
                    self.planned += usize::from(batch.items.as_bucket().is_some());
                    batch
                        .items
                        .iter()
                        .for_each(|it| answer(&it.descriptor, &batch.contributors, true));
                }
                Decision::Control { ranks, descriptor, outcome, .. } => {
                    assert!(
                        !matches!(outcome, Outcome::Failed(it) if it.kind != ErrorKind::Mismatch)
                    );
                    answer(descriptor, ranks, false);
                }
                Decision::NcclComm(..) => unreachable!("all tensors are on the host"),
            }
        }
        *checked = self.cluster.decided[rank].len();
    }

    fn act(&mut self, rank: Rank) {
        self.take_decisions(rank);
        let (cluster, open) = (&mut self.cluster, &mut self.open[rank].0);
        let member = cluster.layout.member_of(rank);
        let Some(action) = self.scripts[rank].pop_front() else { return };
        let mut note = |call: &Arc<Descriptor>| {
            open.entry(call.key.clone()).or_default().push_back(call.clone());
        };
        match &action {
            Action::Async(call) => {
                note(call);
                cluster.submit_async(rank, call);
            }
            Action::Control(name) => {
                let call = Descriptor::control(SetId::WORLD, name.clone());
                note(&call);
                cluster.submit(rank, &call, &[]);
            }
            Action::Poll => cluster.end_bursts(rank),
            Action::Leave => {
                cluster.planners.retain(|(owner, _), _| *owner != rank);
                cluster.nodes[member].leave(rank, SetId::WORLD, LeaveCause::Close, cluster.now);
            }
            Action::WaitForAll => {
                cluster.end_bursts(rank);
                let mut neighbours = cluster.layout.members()[member].ranks.clone();
                if open.values().any(|calls| !calls.is_empty()) {
                    self.scripts[rank].push_front(action);
                } else if neighbours.all(|rank| self.scripts[rank].is_empty()) {
                    cluster.nodes[member].retire();
                }
            }
        }
    }

    /// Returns whether all members have stopped.
    fn run(&mut self, steps: usize) -> bool {
        (0..steps).any(|_| {
            let rank = self.cluster.rng.usize(..self.scripts.len());
            self.act(rank);
            self.cluster.step();
            if self.has_ticks && self.cluster.rng.usize(..300) == 0 {
                self.cluster.tick();
            }
            !self.cluster.states.contains(&State::Running)
        })
    }
}

/// The messages of a job that has come to follow plans, on all its links.
pub fn messages(seed: u64) -> Vec<Message> {
    let mut job = Job::new(seed);
    job.cluster.log = Some(Vec::new());
    job.run(3000);
    job.cluster.log.unwrap()
}

#[test]
fn planned_and_unplanned_calls_match_as_single_calls_would() {
    let mut planned = 0;
    for seed in 0..std::env::var("TEST_SEEDS").map_or(600, |count| count.parse().unwrap()) {
        let mut job = Job::new(seed);
        assert!(job.run(2_000_000), "seed {seed} hangs");
        assert!(job.cluster.states.iter().all(|it| *it == State::Ended(Ok(()))), "seed {seed}");
        for (rank, answers) in job.answers.iter().enumerate() {
            for (key, rounds) in &job.expected {
                let own = rounds.iter().filter(|(ranks, _)| ranks.contains(rank));
                assert!(answers.get(key).into_iter().flatten().eq(own), "seed {seed}, {key:?}");
            }
        }
        assert!(job.cluster.decided.iter().all(|it| {
            let is_of_all = |it: &&Decision| it.ranks().len() == job.scripts.len();
            it.iter().filter(is_of_all).eq(job.cluster.decided[0].iter().filter(is_of_all))
        }));
        planned += usize::from(job.planned > 0);
    }
    assert!(planned > 200, "only {planned} jobs have followed a plan");
}

/// A cluster of 8 ranks whose steps of 50 calls make 2 buckets, and those calls.
fn steady() -> (Cluster, Vec<Arc<Descriptor>>) {
    let mut cluster = Cluster::of(8);
    let calls = Vec::from_iter((0..50).map(|name| sum(&name.to_string(), 40)));
    (0..3).for_each(|_| drop(step(&mut cluster, &calls, 0..8)));
    (cluster, calls)
}

/// Makes a step on some ranks. Returns the requests that have reached the coordinator, and rank 0's decisions.
fn step(
    cluster: &mut Cluster,
    calls: &[Arc<Descriptor>],
    ranks: std::ops::Range<Rank>,
) -> (usize, Vec<Decision>) {
    cluster.requests_to_coordinator = 0;
    cluster.decided.iter_mut().for_each(Vec::clear);
    for rank in ranks {
        calls.iter().for_each(|call| cluster.submit_async(rank, call));
        cluster.end_bursts(rank);
        cluster.settle();
    }
    (cluster.requests_to_coordinator, cluster.decided[0].clone())
}

fn is_planned(decision: &Decision) -> bool {
    matches!(decision, Decision::Run(batch) if batch.items.as_bucket().is_some())
}

#[test]
fn a_steady_step_takes_one_small_request_for_each_bucket_and_link() {
    let (mut cluster, calls) = steady();
    let before = cluster.bytes_sent;
    let (requests, decisions) = step(&mut cluster, &calls, 0..8);
    assert_eq!((requests, decisions.len()), (2 * 4, 2));
    assert!(decisions.iter().all(is_planned));
    assert!(cluster.bytes_sent - before < 7 * 2 * 2 * 30);
}

#[test]
fn a_step_that_differs_is_negotiated_and_then_learnt() {
    let (mut cluster, mut calls) = steady();
    calls.remove(10);
    let planned = (0..8).map(|_| step(&mut cluster, &calls, 0..8).1.iter().any(is_planned));
    assert_eq!(Vec::from_iter(planned), [false, false, false, false, true, true, true, true]);
}

#[test]
fn one_rank_that_waits_releases_what_the_others_hold() {
    let (mut cluster, calls) = steady();
    (1..8).for_each(|rank| cluster.submit_async(rank, &calls[0]));
    assert_eq!(step(&mut cluster, &calls[..1], 0..1).1.len(), 1);
}

#[test]
fn calls_that_nobody_waits_for_start_after_a_whole_tick() {
    let (mut cluster, calls) = steady();
    let decided = cluster.decided[0].len();
    (0..8).for_each(|rank| cluster.submit_async(rank, &calls[0]));
    cluster.pass(1);
    assert_eq!(cluster.decided[0].len(), decided);
    cluster.pass(1);
    assert_eq!(cluster.decided[0].len(), decided + 1);
}

#[test]
fn a_trickle_of_calls_is_not_held_for_longer_than_a_single_one() {
    let (mut cluster, calls) = steady();
    let decided = cluster.decided[0].len();
    for call in &calls[..2] {
        (0..8).for_each(|rank| cluster.submit_async(rank, call));
        cluster.pass(1);
    }
    assert!(cluster.decided[0].len() > decided);
}

#[test]
fn a_stall_report_names_the_calls_of_a_bucket() {
    let (mut cluster, calls) = steady();
    step(&mut cluster, &calls, 0..7);
    cluster.pass(POLICY.stall_warning.as_secs() + 3);
    let warning = cluster.warnings.last().unwrap();
    assert!(warning.contains("for rank 7") && warning.contains("allreduce \"0\""), "{warning}");
}

#[test]
fn the_coordinator_reports_the_plans_in_force() {
    let (mut cluster, _) = steady();
    cluster.nodes[3].ask(RankSet::single(0), Purpose::Status { wants_stacks: false });
    cluster.settle();
    let plans = &cluster.answers[0].coordinator.as_ref().unwrap().plans;
    let buckets = plans[0].buckets.iter().map(|it| (it.calls, it.bytes));
    assert_eq!((plans.len(), Vec::from_iter(buckets)), (1, vec![(25, 1000), (25, 1000)]));
}
