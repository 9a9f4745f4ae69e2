//! The rules of succession on a fake network that loses, repeats and reorders letters, with kills,
//! freezes, partitions and newcomers at random moments. Every run is a function of its seed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::{Letter, Peer, PeerId, Recipient, Roster, Succession, Terms, Testament, Verdict};
use crate::error::Error;

const STEP: Duration = Duration::from_millis(20);

struct Process {
    rules: Succession,
    host: usize,
    /// Its own clock, which stands still while it is frozen.
    now: Duration,
    is_frozen: bool,
    /// What it last recorded.
    will: Testament,
    is_dead: bool,
    roster: Option<Arc<Roster>>,
    cause: Option<Error>,
    /// The processes whose deaths it has been told of.
    mourned: Vec<usize>,
}

struct World {
    rng: Rng,
    terms: Terms,
    processes: Vec<Process>,
    flying: Vec<(usize, Letter)>,
    /// Hosts below this one cannot reach the rest.
    cut: usize,
    /// Out of 100, for loss, for repetition, and for a death in the middle of sending.
    mischief: u8,
    chosen: BTreeMap<u64, Arc<Roster>>,
}

impl World {
    fn new(seed: u64, hosts: &[usize], min_ranks: usize) -> Self {
        let terms = Terms {
            min_ranks,
            founders: Some(hosts.len()),
            search: Duration::from_millis(200),
            start_timeout: Duration::from_secs(20),
            peer_timeout: Duration::from_secs(1),
            shared: Vec::new(),
        };
        let (processes, flying, cut, mischief, chosen) = Default::default();
        let rng = Rng::with_seed(seed);
        let mut world = Self { rng, terms, processes, flying, cut, mischief, chosen };
        hosts.iter().enumerate().for_each(|(seat, &host)| world.start(seat, host));
        world.run(Duration::from_secs(1));
        assert_eq!(world.going_on().len(), hosts.len());
        world
    }

    fn start(&mut self, seat: usize, host: usize) {
        let id = PeerId(self.processes.len() as u128);
        let me = Peer {
            id,
            seat: Some(seat),
            who: String::new(),
            addresses: Vec::new(),
            meeting_port: 0,
        };
        let rules = Succession::new(me, self.terms.clone());
        let (now, is_frozen, will, is_dead, roster, cause, mourned) = Default::default();
        self.processes.push(Process {
            rules,
            host,
            now,
            is_frozen,
            will,
            is_dead,
            roster,
            cause,
            mourned,
        });
    }

    fn run(&mut self, time: Duration) {
        for _ in 0..time.div_duration_f64(STEP) as usize {
            for index in 0..self.processes.len() {
                if !self.processes[index].is_dead && !self.processes[index].is_frozen {
                    self.turn(index);
                }
            }
        }
    }

    fn turn(&mut self, index: usize) {
        self.processes[index].now += STEP;
        let (now, host) = (self.processes[index].now, self.processes[index].host);
        for other in 0..self.processes.len() {
            let Process { is_dead, host: theirs, ref will, .. } = self.processes[other];
            if is_dead
                && theirs == host
                && !self.processes[index].mourned.contains(&other)
                && self.rng.bool()
            {
                let (will, witness) = (will.clone(), &mut self.processes[index]);
                witness.mourned.push(other);
                witness.rules.handle_death(PeerId(other as u128), will, now);
            }
        }
        self.rng.shuffle(&mut self.flying);
        let arrives = |(to, _): &mut (usize, Letter)| *to == index && self.rng.u8(..4) > 0;
        for (_, letter) in self.flying.extract_if(.., arrives) {
            self.processes[index].rules.handle_letter(letter, now);
        }
        let process = &mut self.processes[index];
        process.rules.handle_tick(now);
        process.will = process.rules.testament(false);
        while let Some(verdict) = process.rules.poll_verdict() {
            match verdict {
                Verdict::Begin(roster) => {
                    let first = self.chosen.entry(roster.generation).or_insert(roster.clone());
                    assert_eq!(*first, roster, "a generation has two successors");
                    assert!(roster.members.len() >= self.terms.min_ranks);
                    process.roster = Some(roster);
                }
                Verdict::Over(cause) => (process.cause, process.is_dead) = (Some(cause), true),
            }
        }
        while let Some((to, letter)) = self.processes[index].rules.poll_letter() {
            let recipients = match to {
                Recipient::Peer(peer) => peer.id.0 as usize..peer.id.0 as usize + 1,
                Recipient::FirstDoor => 0..1,
                Recipient::OtherDoors => 1..self.processes.len(),
            };
            for to in recipients.filter(|&to| !self.processes[to].is_dead) {
                let is_cut = (host < self.cut) != (self.processes[to].host < self.cut);
                let copies =
                    if self.rng.u8(..100) < self.mischief { self.rng.usize(..3) } else { 1 };
                self.flying.extend(vec![(to, letter.clone()); if is_cut { 0 } else { copies }]);
            }
            if self.rng.u32(..10_000) < self.mischief.into() {
                self.processes[index].is_dead = true;
                return;
            }
        }
    }

    /// As a failed operation would make it.
    fn alarm(&mut self, index: usize) {
        let Process { rules, roster, now, is_frozen, .. } = &mut self.processes[index];
        if let Some(roster) = roster.as_ref().filter(|_| !*is_frozen) {
            rules.end_generation(roster.generation, *now);
        }
    }

    fn alarm_all(&mut self) {
        (0..self.processes.len()).for_each(|index| self.alarm(index));
    }

    /// The living processes that are in the newest generation.
    fn going_on(&self) -> Vec<usize> {
        let newest = self.chosen.values().next_back();
        let is_in = |process: &Process| !process.is_dead && process.roster.as_ref() == newest;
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
        let (size, spread) = (rng.usize(2..=6), rng.usize(1..=3));
        let hosts: Vec<_> = (0..size).map(|_| rng.usize(..spread)).collect();
        let mut world = World::new(seed, &hosts, rng.usize(1..=2));
        world.mischief = rng.u8(..40);
        for _ in 0..40 {
            let index = rng.usize(..world.processes.len());
            match rng.u8(..12) {
                0 => world.processes[index].is_dead = true,
                1 | 2 => world.processes[index].is_frozen ^= true,
                3 => world.cut = rng.usize(..spread),
                4 => world.start(rng.usize(1..8), rng.usize(..spread)),
                5..=7 => world.alarm(index),
                _ => world.alarm_all(),
            }
            world.run(STEP * rng.u32(..[4, 40][usize::from(index.is_multiple_of(2))]));
        }
        generations += world.chosen.len() - 1;
    }
    assert!(generations > 2000, "only {generations} generations were explored");
}

#[test]
fn survivors_on_one_host_go_on_whenever_the_others_die() {
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let size = rng.usize(2..=6);
        let mut world = World::new(seed, &vec![0; size], 1);
        let mut alive: Vec<_> = (0..size).collect();
        for _ in 0..rng.usize(1..size) {
            world.processes[alive.remove(rng.usize(..alive.len()))].is_dead = true;
            world.alarm(alive[rng.usize(..alive.len())]);
            world.run(STEP * rng.u32(..12));
        }
        // The first may choose a roster with the dead in it, because one of them had accepted it.
        for _ in 0..2 {
            world.alarm_all();
            world.run(Duration::from_secs(3));
        }
        assert_eq!(world.going_on(), alive, "seed {seed}");
        assert_eq!(world.chosen.pop_last().unwrap().1.members.len(), alive.len(), "seed {seed}");
    }
}

#[test]
fn only_a_majority_goes_on_after_a_partition() {
    for (hosts, winners) in [([0, 0, 1, 1], &[][..]), ([0, 1, 1, 1], &[1, 2, 3])] {
        let mut world = World::new(0, &hosts, 1);
        world.cut = 1;
        world.alarm_all();
        world.run(Duration::from_secs(25));
        assert_eq!(world.going_on(), winners);
        assert!(world.cause(0).contains("needs 3, a majority of the 4"), "{}", world.cause(0));
    }
}

#[test]
fn a_member_that_wakes_among_the_dead_learns_that_they_went_on() {
    let mut world = World::new(0, &[0, 0, 0], 1);
    world.processes[2].is_frozen = true;
    world.alarm_all();
    world.run(Duration::from_secs(3));
    assert_eq!(world.going_on(), [0, 1]);
    (world.processes[0].is_dead, world.processes[1].is_dead) = (true, true);
    world.flying.clear();
    world.processes[2].is_frozen = false;
    world.alarm(2);
    world.run(Duration::from_secs(3));
    assert!(world.cause(2).contains("has gone on without this process"));
}

#[test]
fn below_the_minimum_the_job_waits_for_a_newcomer_and_then_gives_up() {
    for comes in [true, false] {
        let mut world = World::new(0, &[0, 0, 0], 3);
        world.processes[0].is_dead = true;
        world.alarm_all();
        world.run(Duration::from_secs(15));
        if comes {
            world.start(0, 0);
        }
        world.run(Duration::from_secs(10));
        if comes {
            assert_eq!(world.chosen[&1].rank_of(PeerId(3)), Some(0));
        } else {
            assert!(
                [1, 2].iter().all(|&index| world.cause(index).contains("has 2 ranks and needs 3"))
            );
        }
    }
}
