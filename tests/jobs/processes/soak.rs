//! Jobs of 2 to 8 processes on mixed transports, each with a kill, a freeze or a partition at a
//! random moment. `scripts/soak` runs many; `SOAK_JOBS` and `SOAK_SEED` choose which.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringfuse::{ReduceOp, Result};
use rustix::process::Signal;

use super::program::{Running, job_name, rank_program};
use crate::support::hosts::Hosts;

const HOSTS: usize = 3;
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Freeze,
    Partition,
}

fn steps_of(rank: usize) -> usize {
    6 + rank % 3 * 2
}

/// It checks every result, and says where it is.
fn train() -> Result<()> {
    let comm = ringfuse::init()?;
    for step in 0..steps_of(comm.rank()) {
        println!("at {step}.");
        let active: Vec<u32> = (0..comm.size())
            .filter(|&rank| steps_of(rank) > step)
            .map(|rank| rank as u32)
            .collect();
        let (own, sum) = (
            comm.rank() as u32 + step as u32,
            active.iter().map(|rank| rank + step as u32).sum::<u32>(),
        );
        let mut shared = comm.shared_buffer(200_000)?;
        shared.fill(own);
        let shared = comm.allreduce_async("shared", shared, ReduceOp::Sum);
        let heaps = [3, 500_000]
            .map(|len| comm.allreduce_async(&len.to_string(), vec![own; len], ReduceOp::Sum));
        assert_eq!(comm.allgather("ranks", &[comm.rank() as u32])?.as_slice(), active);
        for pending in heaps {
            assert!(pending.wait()?.iter().all(|&value| value == sum));
        }
        assert!(shared.wait()?.iter().all(|&value| value == sum));
    }
    println!("at {}.", steps_of(comm.rank()));
    comm.join()?;
    println!("at {}.", steps_of(comm.rank()) + 1);
    comm.close()
}

/// Returns the fault, and how long the slowest other rank took to report it, if any had to.
fn job(program: &[String], hosts: Option<&Hosts>, seed: u64) -> (Fault, Option<Duration>) {
    let rng = &mut Rng::with_seed(seed);
    let (size, spread) = (rng.usize(2..=8), if hosts.is_some() { rng.usize(1..=HOSTS) } else { 1 });
    let placement: Vec<usize> = (0..size).map(|_| rng.usize(..spread)).collect();
    let victim = rng.usize(..size);
    // `None` is while the job starts.
    let moment = rng.usize(..steps_of(victim) + 4).checked_sub(2);
    let can_be_cut = moment.is_some() && placement.iter().any(|&host| host != placement[victim]);
    let fault =
        [Fault::Kill, Fault::Freeze, Fault::Partition][rng.usize(..2 + usize::from(can_be_cut))];
    let is_hit = |rank: usize| {
        rank == victim || (fault == Fault::Partition && placement[rank] == placement[victim])
    };

    let (job, timeout) = (job_name(), format!("{PEER_TIMEOUT:?}"));
    let coordinator =
        if spread > 1 { format!("10.77.0.{}:29500", placement[0] + 1) } else { String::new() };
    let settings = [
        ("RINGFUSE_JOB", &job[..]),
        ("RINGFUSE_COORDINATOR", &coordinator),
        ("RINGFUSE_SECRET", "a test's secret"),
        ("RINGFUSE_TRANSPORT", ["auto", "auto", "tcp"][rng.usize(..3)]),
        ("RINGFUSE_PEER_TIMEOUT", &timeout),
        ("RINGFUSE_START_TIMEOUT", if moment.is_some() { "1min" } else { "5s" }),
    ];
    let start = |rank: usize| {
        hosts.inspect(|hosts| hosts.enter(placement[rank]));
        Running::rank(program, rank, size, &settings)
    };
    let mut ranks: Vec<Running> = (0..size).map(start).collect();

    if let Some(step) = moment {
        ranks[victim].expect(&format!("at {step}."));
    }
    std::thread::sleep(Duration::from_micros(
        rng.u64(..if moment.is_some() { 3000 } else { 15_000 }),
    ));
    match (fault, hosts) {
        (Fault::Kill, _) => ranks[victim].signal(Signal::KILL),
        (Fault::Freeze, _) | (_, None) => ranks[victim].signal(Signal::STOP),
        (Fault::Partition, Some(hosts)) => {
            let others: Vec<_> = (0..HOSTS).filter(|&host| host != placement[victim]).collect();
            hosts.cut(placement[victim], &others);
        }
    }
    let struck = Instant::now();

    let mut slowest = None;
    let others_first =
        (0..size).filter(|&rank| !is_hit(rank)).chain((0..size).filter(|&rank| is_hit(rank)));
    for rank in others_first {
        if rank == victim && fault == Fault::Freeze {
            ranks[rank].signal(Signal::CONT);
        }
        let (error, code) = (ranks[rank].wait_for("error: "), ranks[rank].finish());
        let case = format!(
            "seed {seed}: {fault:?} of rank {victim} of {placement:?}; rank {rank} says\n{}",
            ranks[rank].output()
        );
        // A wrong result is a panic, whose code is 101.
        assert!(
            code == Some(error.is_some().into())
                || (rank == victim && fault == Fault::Kill && code.is_none()),
            "{case}"
        );
        if let Some((at, error)) = error.filter(|_| !is_hit(rank)) {
            let named = if moment.is_some() { "error: rank" } else { "rank" };
            let is_named = |hit: usize| {
                [" ", ":"].iter().any(|end| error.contains(&format!("{named} {hit}{end}")))
            };
            // One that comes only after rank 0 has given up can know of no one else.
            let is_too_late =
                moment.is_none() && victim != 0 && error.contains("did not reach rank 0");
            if is_too_late {
                println!("seed {seed}: rank {rank} came after rank 0 had gone");
            }
            assert!(is_too_late || (0..size).filter(|&rank| is_hit(rank)).any(is_named), "{case}");
            // A rank that never came can be missed only at the start timeout.
            if !error.contains("RINGFUSE_START_TIMEOUT") {
                slowest = slowest.max(Some(at.saturating_duration_since(struck)));
            }
        }
    }
    if let Some(hosts) = hosts {
        let is_clean =
            |host| hosts.table(host, "unix").is_empty() && hosts.listeners(host).is_empty();
        assert!((0..HOSTS).all(is_clean), "seed {seed} has left a socket behind");
        if fault == Fault::Partition {
            hosts.heal();
        }
    }
    (fault, slowest)
}

#[test]
fn every_fault_is_named_and_nothing_is_wrong_or_left_behind() {
    #[expect(clippy::redundant_closure, reason = "the closure's type names this test")]
    let program = rank_program(|| train());
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let (first, count) = (number("SOAK_SEED").unwrap_or(0), number("SOAK_JOBS").unwrap_or(18));
    // Most of a job's time is spent waiting for a timeout, so a few run at once.
    const LANES: u64 = 3;
    let lane = |lane: u64| {
        let hosts = Hosts::new(HOSTS).filter(Hosts::can_be_cut);
        let seeds = (first + lane..first + count).step_by(LANES as usize);
        seeds.map(|seed| job(&program, hosts.as_ref(), seed)).collect::<Vec<_>>()
    };
    let outcomes = std::thread::scope(|scope| {
        let lanes: Vec<_> = (0..LANES).map(|index| scope.spawn(move || lane(index))).collect();
        lanes.into_iter().flat_map(|lane| lane.join().unwrap()).collect::<Vec<_>>()
    });

    let mut delays = BTreeMap::<Fault, Vec<Option<Duration>>>::new();
    outcomes.into_iter().for_each(|(fault, delay)| delays.entry(fault).or_default().push(delay));
    println!("fault      jobs  timed  median s  slowest s  (peer timeout {PEER_TIMEOUT:?})");
    for (fault, delays) in delays {
        let mut timed: Vec<_> = delays.iter().flatten().map(Duration::as_secs_f64).collect();
        timed.sort_by(f64::total_cmp);
        let [median, slowest] =
            [timed.get(timed.len() / 2), timed.last()].map(|time| *time.unwrap_or(&f64::NAN));
        println!(
            "{:9}  {:4}  {:5}  {median:8.3}  {slowest:9.3}",
            format!("{fault:?}"),
            delays.len(),
            timed.len()
        );
    }
}
