//! Random kills and restarts, also during recoveries and starts. `scripts/soak --elastic` runs many;
//! `SOAK_KILLS` and `SOAK_SEED` choose which.

use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;

use crate::support::hosts::Hosts;
use crate::support::program::rank_program;
use crate::trainee::{Job, train};

const KILLS_PER_JOB: usize = 20;

/// Returns how many kills there were.
fn job(program: &[String], hosts: Option<&Hosts>, seed: u64) -> usize {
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
        // One rank keeps the state. Where deaths are not proven, a majority must stay.
        let mut victims: Vec<_> = (0..size).collect();
        rng.shuffle(&mut victims);
        victims.truncate(if hosts.is_some() { 1 } else { rng.usize(1..size) });
        let blows = if hosts.is_some() { 1 } else { rng.usize(1..=2 * victims.len()) };
        let mut struck = Vec::new();
        for &victim in victims.iter().cycle().take(blows) {
            let longest = [2_000, 20_000, 100_000][rng.usize(..3)];
            std::thread::sleep(Duration::from_micros(rng.u64(..longest)));
            ranks[victim].signal(Signal::KILL);
            // Any other end is an error or a failed check.
            assert_eq!(ranks[victim].finish(), None, "seed {seed}: {}", ranks[victim].output());
            ranks[victim] = job.start(victim);
            struck.extend((!struck.contains(&victim)).then_some(victim));
        }
        kills += blows;
        struck.into_iter().for_each(|victim| drop(ranks[victim].expect("goes on from step")));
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
        kills += job(&program, hosts.as_ref(), seed);
        seed += 1;
    }
    println!("{kills} kills and restarts in {} jobs", seed - first);
}
