//! The consensus on a simulated network that loses, duplicates and reorders messages. Processes are
//! killed, frozen, partitioned and added at random moments. The seed determines the whole run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::{AcceptorState, Consensus, Event, Generation, Message, Peer, PeerId, Recipient, Rules};
use crate::error::Error;

const STEP: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Process {
    consensus: Consensus,
    host: usize,
    /// Its own clock, which stands still while it is frozen.
    now: Duration,
    is_frozen: bool,
    /// The state that it last recorded, which the others of its host can read after its death.
    recorded: AcceptorState,
    is_dead: bool,
    generation: Option<Arc<Generation>>,
    cause: Option<Error>,
    /// The processes whose deaths it has been told of.
    known_deaths: Vec<usize>,
}

#[derive(Default)]
struct Simulation {
    rng: Rng,
    rules: Rules,
    processes: Vec<Process>,
    in_flight: Vec<(usize, Message)>,
    /// Hosts below this one cannot reach the rest.
    cut: usize,
    /// The percentage of messages that may be lost or duplicated. A process also dies after sending
    /// a message, with a hundredth of this probability.
    fault_percent: u8,
    /// Whether messages are changed on their way. The processes then need not agree.
    is_damaged: bool,
    chosen: BTreeMap<u64, Arc<Generation>>,
}

impl Simulation {
    fn new(seed: u64, hosts: &[usize], min_ranks: usize) -> Self {
        let rules = Rules {
            min_ranks,
            initial_size: Some(hosts.len()),
            seeds: Vec::new(),
            start_timeout: Duration::from_secs(20),
            peer_timeout: Duration::from_secs(1),
            shared_settings: Vec::new(),
        };
        let mut sim = Self { rng: Rng::with_seed(seed), rules, ..Self::default() };
        hosts.iter().enumerate().for_each(|(rank, &host)| sim.start(rank, host));
        sim.run(Duration::from_secs(1));
        assert_eq!(sim.current_members().len(), hosts.len());
        sim
    }

    fn start(&mut self, rank: usize, host: usize) {
        let id = PeerId(self.processes.len() as u128);
        let me = Peer { id, launcher_rank: Some(rank), ..Peer::default() };
        let consensus = Consensus::new(me, self.rules.clone());
        self.processes.push(Process { consensus, host, ..Process::default() });
    }

    fn run(&mut self, time: Duration) {
        for _ in 0..time.div_duration_f64(STEP) as usize {
            for index in 0..self.processes.len() {
                if !self.processes[index].is_dead && !self.processes[index].is_frozen {
                    self.step(index);
                }
            }
        }
    }

    fn step(&mut self, index: usize) {
        self.processes[index].now += STEP;
        let (now, host) = (self.processes[index].now, self.processes[index].host);
        for other in 0..self.processes.len() {
            let Process { is_dead, host: theirs, ref recorded, .. } = self.processes[other];
            if is_dead
                && theirs == host
                && !self.processes[index].known_deaths.contains(&other)
                && self.rng.bool()
            {
                let (recorded, process) = (recorded.clone(), &mut self.processes[index]);
                process.known_deaths.push(other);
                process.consensus.handle(Event::Death(PeerId(other as u128), recorded), now);
            }
        }
        self.rng.shuffle(&mut self.in_flight);
        let arrives = |(to, _): &mut (usize, Message)| *to == index && self.rng.u8(..4) > 0;
        for (_, message) in self.in_flight.extract_if(.., arrives) {
            self.processes[index].consensus.handle(Event::Message(message), now);
        }
        let process = &mut self.processes[index];
        process.consensus.handle_tick(now);
        process.recorded = process.consensus.acceptor_state(false);
        while let Some(outcome) = process.consensus.poll_outcome() {
            match outcome {
                Ok(generation) if self.is_damaged => process.generation = Some(generation),
                Ok(generation) => {
                    let first =
                        self.chosen.entry(generation.id.number).or_insert(generation.clone());
                    assert_eq!(*first, generation, "a generation has two successors");
                    assert!(generation.members.len() >= self.rules.min_ranks);
                    process.generation = Some(generation);
                }
                Err(cause) => (process.cause, process.is_dead) = (Some(cause), true),
            }
        }
        while let Some((to, message)) = self.processes[index].consensus.poll_message() {
            let recipients = match to {
                Recipient::Peer(peer) => peer.id.0 as usize..(peer.id.0 as usize).saturating_add(1),
                Recipient::Seed(index) => index..index + 1,
                Recipient::OtherSeeds => 1..self.processes.len(),
            };
            for to in recipients.filter(|&to| self.processes.get(to).is_some_and(|it| !it.is_dead))
            {
                let is_cut = (host < self.cut) != (self.processes[to].host < self.cut);
                let copies =
                    if self.rng.u8(..100) < self.fault_percent { self.rng.usize(..3) } else { 1 };
                self.in_flight.extend(vec![(to, message.clone()); if is_cut { 0 } else { copies }]);
            }
            if self.rng.u32(..10_000) < self.fault_percent.into() {
                self.processes[index].is_dead = true;
                return;
            }
        }
    }

    /// Makes the process ask for a new generation, as it would after a failed operation.
    fn start_vote(&mut self, index: usize) {
        let Process { consensus, generation, now, is_frozen, .. } = &mut self.processes[index];
        if let Some(generation) = generation.as_ref().filter(|_| !*is_frozen) {
            consensus.end_generation(generation.id.number, *now);
        }
    }

    fn start_vote_everywhere(&mut self) {
        (0..self.processes.len()).for_each(|index| self.start_vote(index));
    }

    /// The living processes that are in the newest generation.
    fn current_members(&self) -> Vec<usize> {
        let newest = self.chosen.values().next_back();
        let is_in = |process: &Process| !process.is_dead && process.generation.as_ref() == newest;
        (0..self.processes.len()).filter(|&index| is_in(&self.processes[index])).collect()
    }

    fn cause(&self, index: usize) -> String {
        self.processes[index].cause.as_ref().unwrap().to_string()
    }
}

#[test]
fn no_generation_has_two_successors_whatever_happens() {
    let mut generations = 0;
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let (size, host_count) = (rng.usize(2..=6), rng.usize(1..=3));
        let hosts: Vec<_> = (0..size).map(|_| rng.usize(..host_count)).collect();
        let mut sim = Simulation::new(seed, &hosts, rng.usize(1..=2));
        sim.fault_percent = rng.u8(..40);
        for _ in 0..40 {
            let index = rng.usize(..sim.processes.len());
            match rng.u8(..12) {
                0 => sim.processes[index].is_dead = true,
                1 | 2 => sim.processes[index].is_frozen ^= true,
                3 => sim.cut = rng.usize(..host_count),
                4 => sim.start(rng.usize(1..8), rng.usize(..host_count)),
                5..=7 => sim.start_vote(index),
                _ => sim.start_vote_everywhere(),
            }
            sim.run(STEP * rng.u32(..[4, 40][usize::from(index.is_multiple_of(2))]));
        }
        generations += sim.chosen.len() - 1;
    }
    assert!(generations > 2000, "only {generations} generations were explored");
}

#[test]
fn survivors_on_one_host_go_on_whenever_the_others_die() {
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let size = rng.usize(2..=6);
        let mut sim = Simulation::new(seed, &vec![0; size], 1);
        let mut alive: Vec<_> = (0..size).collect();
        for _ in 0..rng.usize(1..size) {
            sim.processes[alive.remove(rng.usize(..alive.len()))].is_dead = true;
            sim.start_vote(alive[rng.usize(..alive.len())]);
            sim.run(STEP * rng.u32(..12));
        }
        // The first vote may choose a generation that lists dead members, because one of them had
        // accepted that proposal. The second vote drops them.
        for _ in 0..2 {
            sim.start_vote_everywhere();
            sim.run(Duration::from_secs(3));
        }
        assert_eq!(sim.current_members(), alive, "seed {seed}");
        assert_eq!(sim.chosen.pop_last().unwrap().1.members.len(), alive.len(), "seed {seed}");
    }
}

#[test]
fn only_a_majority_goes_on_after_a_partition() {
    for (hosts, winners) in [([0, 0, 1, 1], &[][..]), ([0, 1, 1, 1], &[1, 2, 3])] {
        let mut sim = Simulation::new(0, &hosts, 1);
        sim.cut = 1;
        sim.start_vote_everywhere();
        sim.run(Duration::from_secs(25));
        assert_eq!(sim.current_members(), winners);
        assert!(sim.cause(0).contains("needs 3, a majority of the 4"), "{}", sim.cause(0));
    }
}

#[test]
fn a_frozen_member_learns_from_the_dead_members_that_they_went_on() {
    let mut sim = Simulation::new(0, &[0, 0, 0], 1);
    sim.processes[2].is_frozen = true;
    sim.start_vote_everywhere();
    sim.run(Duration::from_secs(3));
    assert_eq!(sim.current_members(), [0, 1]);
    (sim.processes[0].is_dead, sim.processes[1].is_dead) = (true, true);
    sim.in_flight.clear();
    sim.processes[2].is_frozen = false;
    sim.start_vote(2);
    sim.run(Duration::from_secs(3));
    assert!(sim.cause(2).contains("has gone on without this process"));
}

#[test]
fn below_the_minimum_all_survivors_report_one_size_although_they_give_up_one_after_another() {
    for (seed, late) in (0..10).zip([1, 2].into_iter().cycle()) {
        let mut sim = Simulation::new(seed, &[0, 0, 0], 3);
        sim.processes[0].is_dead = true;
        sim.start_vote_everywhere();
        sim.run(Duration::from_secs(5));
        // The clock of this process falls behind, so the other survivor times out well before it.
        sim.processes[late].is_frozen = true;
        sim.run(Duration::from_secs(2));
        sim.processes[late].is_frozen = false;
        sim.run(Duration::from_secs(20));
        for index in [1, 2] {
            assert!(sim.cause(index).contains("has 2 ranks and needs 3"), "{}", sim.cause(index));
        }
    }
}

#[test]
fn below_the_minimum_the_job_waits_for_a_newcomer_and_then_gives_up() {
    for comes in [true, false] {
        let mut sim = Simulation::new(0, &[0, 0, 0], 3);
        sim.processes[0].is_dead = true;
        sim.start_vote_everywhere();
        sim.run(Duration::from_secs(15));
        if comes {
            sim.start(0, 0);
        }
        sim.run(Duration::from_secs(10));
        if comes {
            assert_eq!(sim.chosen[&1].rank_of(PeerId(3)), Some(0));
        } else {
            assert!(
                [1, 2].iter().all(|&index| sim.cause(index).contains("has 2 ranks and needs 3"))
            );
        }
    }
}

#[test]
fn a_damaged_message_ends_a_process_or_is_handled() {
    let mut refused = 0;
    for seed in damage::seeds(300) {
        let rng = &mut Rng::with_seed(seed);
        let mut sim = Simulation::new(seed, &[0, 0, 1, 1], 1);
        sim.processes[rng.usize(..4)].is_dead = true;
        sim.is_damaged = true;
        sim.start(1, 0);
        sim.start_vote_everywhere();
        for _ in 0..40 {
            if rng.u8(..40) == 0 {
                sim.processes[rng.usize(..5)].consensus.leave(false);
            }
            for (_, message) in &mut sim.in_flight {
                if rng.u8(..3) == 0 {
                    *message = damage::value(message, rng);
                }
            }
            sim.start_vote_everywhere();
            sim.run(STEP);
        }
        let causes = sim.processes.iter().filter_map(|process| process.cause.as_ref());
        refused += causes.filter(|cause| cause.to_string().contains("sent a bad message")).count();
    }
    assert!(refused > 30, "{refused}");
}
