//! Kills and restarts ranks at random moments, including during recoveries and start-ups.
//!
//! `SOAK_KILLS` sets the number of kills and `SOAK_SEED` the first seed. `scripts/soak --elastic`
//! runs this test with many kills.

use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;
use support::hosts::Hosts;
use support::program::rank_program;

use crate::training_job::{Job, train};

const KILLS_PER_JOB: usize = 20;

/// Runs one job with random settings and kills, and returns the number of kills.
fn run_job(program: &[String], hosts: Option<&Hosts>, seed: u64) -> usize {
    let rng = &mut Rng::with_seed(seed);
    let hosts = hosts.filter(|_| seed % 3 == 2);
    let size = rng.usize(if hosts.is_some() { 3 } else { 2 }..=6);
    let mut job = Job::new(program, size, rng.usize(1..=size));
    job = job.set("RINGFUSE_TRANSPORT", ["auto", "tcp"][rng.usize(..2)]);
    if let Some(hosts) = hosts {
        job = job.on(hosts, &(0..size).map(|rank| rank % 3).collect::<Vec<_>>());
    }
    println!("seed {seed}: {size} ranks, {:?}", &job.settings[1..]);
    let (mut ranks, mut kills) = (job.start_all(), 0);
    while kills < KILLS_PER_JOB {
        // At least one rank must survive to keep the state. On several hosts, deaths may not be
        // proven, so a majority must survive.
        let mut targets: Vec<_> = (0..size).collect();
        rng.shuffle(&mut targets);
        targets.truncate(if hosts.is_some() { 1 } else { rng.usize(1..size) });
        let count = if hosts.is_some() { 1 } else { rng.usize(1..=2 * targets.len()) };
        let mut restarted = Vec::new();
        for &target in targets.iter().cycle().take(count) {
            let longest = [2_000, 20_000, 100_000][rng.usize(..3)];
            std::thread::sleep(Duration::from_micros(rng.u64(..longest)));
            ranks[target].signal(Signal::KILL);
            // A rank that has an exit code ended before the kill, on an error or a failed check.
            assert_eq!(ranks[target].finish(), None, "seed {seed}: {}", ranks[target].output());
            ranks[target] = job.start(target);
            restarted.extend((!restarted.contains(&target)).then_some(target));
        }
        kills += count;
        restarted.into_iter().for_each(|target| drop(ranks[target].expect("goes on from step")));
    }
    job.finish(&mut ranks);
    kills
}

#[test]
fn weights_agree_and_each_sample_is_in_one_committed_step() {
    let program = rank_program(|| train());
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let (first, wanted) = (number("SOAK_SEED").unwrap_or(0), number("SOAK_KILLS").unwrap_or(60));
    let (hosts, mut kills, mut seed) = (Hosts::new(3), 0, first);
    while kills < wanted as usize {
        kills += run_job(&program, hosts.as_ref(), seed);
        seed += 1;
    }
    println!("{kills} kills and restarts in {} jobs", seed - first);
}
