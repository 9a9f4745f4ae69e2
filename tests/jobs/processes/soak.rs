//! Jobs of 2 to 8 processes on mixed transports, each with one [`Fault`] at a
//! random moment. `SOAK_JOBS` sets the number of jobs and `SOAK_SEED` the first seed.
//! `scripts/soak` runs many jobs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringfuse::{ReduceOp, Result};
use rustix::process::Signal;
use support::hosts::Hosts;

use super::program::{Running, block_stderr, job_name, rank_program};

const HOSTS: usize = 3;
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// This is set only for the faults of the training loop.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Freeze,
    Partition,
    /// The victim's host loses large packets.
    Mtu,
    /// The victim's training loop hangs, while its engine lives.
    Hang,
    /// Rank 0 must warn of the victim's pause while its stderr is blocked. This job must succeed.
    BlockedOutput,
}

fn steps_of(rank: usize) -> usize {
    6 + rank % 3 * 2
}

/// The body of each rank. It checks every result, and prints each step that it reaches.
fn train() -> Result<()> {
    let comm = ringfuse::init()?;
    let is_set = |name, step: usize| {
        std::env::var(name).is_ok_and(|it| it == format!("{} {step}", comm.rank()))
    };
    let _blocked = (comm.rank() == 0 && std::env::var("TEST_PAUSE").is_ok_and(|it| !it.is_empty()))
        .then(block_stderr);
    for step in 0..steps_of(comm.rank()) {
        println!("at {step}.");
        while is_set("TEST_HANG", step) {
            std::thread::park();
        }
        if is_set("TEST_PAUSE", step) {
            std::thread::sleep(PEER_TIMEOUT + Duration::from_secs(1));
        }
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
        let private = [3, 500_000]
            .map(|len| comm.allreduce_async(&len.to_string(), vec![own; len], ReduceOp::Sum));
        assert_eq!(comm.allgather("ranks", &[comm.rank() as u32])?.as_slice(), active);
        for pending in private {
            assert!(pending.wait()?.iter().all(|&value| value == sum));
        }
        assert!(shared.wait()?.iter().all(|&value| value == sum));
    }
    println!("at {}.", steps_of(comm.rank()));
    comm.join()?;
    println!("at {}.", steps_of(comm.rank()) + 1);
    comm.close()
}

/// Runs one job with one fault. Returns the fault and, if other ranks had to report it, how long
/// the slowest of them took.
fn job(program: &[String], hosts: Option<&Hosts>, seed: u64) -> (Fault, Option<Duration>) {
    let rng = &mut Rng::with_seed(seed);
    let (size, spread) = (rng.usize(2..=8), if hosts.is_some() { rng.usize(1..=HOSTS) } else { 1 });
    let placement: Vec<usize> = (0..size).map(|_| rng.usize(..spread)).collect();
    let victim = rng.usize(..size);
    // The victim's step at which the fault happens. `None` means during the start-up.
    let moment = rng.usize(..steps_of(victim) + 4).checked_sub(2);
    let can_be_cut = moment.is_some() && placement.iter().any(|&host| host != placement[victim]);
    let mut faults = vec![Fault::Kill, Fault::Freeze];
    if can_be_cut {
        faults.extend([Fault::Partition, Fault::Mtu]);
    }
    if moment.is_some_and(|step| step < steps_of(victim)) {
        faults.extend([Fault::Hang, Fault::BlockedOutput]);
    }
    let fault = faults[rng.usize(..faults.len())];
    let is_affected = |rank: usize| {
        rank == victim
            || (matches!(fault, Fault::Partition | Fault::Mtu)
                && placement[rank] == placement[victim])
    };
    let only_for = |wanted, value: String| if fault == wanted { value } else { String::new() };
    let place = format!("{victim} {}", moment.unwrap_or(0));

    let (job, timeout) = (job_name(), format!("{PEER_TIMEOUT:?}"));
    let coordinator =
        if spread > 1 { format!("10.77.0.{}:29500", placement[0] + 1) } else { String::new() };
    let settings = [
        ("RINGFUSE_JOB", &job[..]),
        ("RINGFUSE_COORDINATOR", &coordinator),
        ("RINGFUSE_SECRET", support::SECRET),
        ("RINGFUSE_TRANSPORT", ["auto", "auto", "tcp"][rng.usize(..3)]),
        ("RINGFUSE_PEER_TIMEOUT", &timeout),
        ("RINGFUSE_START_TIMEOUT", if moment.is_some() { "1min" } else { "5s" }),
        ("RINGFUSE_STALL_TIMEOUT", &only_for(Fault::Hang, format!("{STALL_TIMEOUT:?}"))),
        ("RINGFUSE_STALL_WARNING", &only_for(Fault::BlockedOutput, "200ms".to_owned())),
        ("TEST_HANG", &only_for(Fault::Hang, place.clone())),
        ("TEST_PAUSE", &only_for(Fault::BlockedOutput, place)),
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
        (Fault::Hang | Fault::BlockedOutput, _) => {}
        (Fault::Mtu, Some(hosts)) => hosts.lose_large_packets(placement[victim]),
        (Fault::Freeze, _) | (_, None) => ranks[victim].signal(Signal::STOP),
        (Fault::Partition, Some(hosts)) => {
            let others: Vec<_> = (0..HOSTS).filter(|&host| host != placement[victim]).collect();
            hosts.cut(placement[victim], &others);
        }
    }
    let fault_time = Instant::now();

    let mut slowest = None;
    let others_first = (0..size)
        .filter(|&rank| !is_affected(rank))
        .chain((0..size).filter(|&rank| is_affected(rank)));
    for rank in others_first {
        if rank == victim && fault == Fault::Freeze {
            ranks[rank].signal(Signal::CONT);
        } else if rank == victim && fault == Fault::Hang {
            ranks[rank].signal(Signal::KILL);
        }
        let (error, code) = (ranks[rank].wait_for("error: "), ranks[rank].finish());
        let case = format!(
            "seed {seed}: {fault:?} of rank {victim} of {placement:?}; rank {rank} says\n{}",
            ranks[rank].output()
        );
        // A wrong result makes the rank panic, which gives the exit code 101.
        assert!(
            code == Some(error.is_some().into())
                || (rank == victim && matches!(fault, Fault::Kill | Fault::Hang) && code.is_none()),
            "{case}"
        );
        assert!(error.is_none() || fault != Fault::BlockedOutput, "{case}");
        if let Some((at, error)) = error.filter(|_| !is_affected(rank)) {
            assert!(error.contains("MTU") || fault != Fault::Mtu, "{case}");
            let named = match fault {
                Fault::Hang => "for rank",
                Fault::Mtu => "rank",
                _ if moment.is_none() => "rank",
                _ => "error: rank",
            };
            let is_named = |affected: usize| {
                [" ", ":"].iter().any(|end| error.contains(&format!("{named} {affected}{end}")))
            };
            // A rank that starts after rank 0 has given up cannot learn which rank failed.
            let is_too_late =
                moment.is_none() && victim != 0 && error.contains("did not reach rank 0");
            if is_too_late {
                println!("seed {seed}: rank {rank} came after rank 0 had gone");
            }
            assert!(
                is_too_late || (0..size).filter(|&rank| is_affected(rank)).any(is_named),
                "{case}"
            );
            // Only the start timeout can report a rank that never connected, so that is not timed.
            if !error.contains("RINGFUSE_START_TIMEOUT") {
                slowest = slowest.max(Some(at.saturating_duration_since(fault_time)));
            }
        }
    }
    if let Some(hosts) = hosts {
        let is_clean =
            |host| hosts.table(host, "unix").is_empty() && hosts.listeners(host).is_empty();
        assert!((0..HOSTS).all(is_clean), "seed {seed} has left a socket behind");
        if matches!(fault, Fault::Partition | Fault::Mtu) {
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
    const WORKERS: u64 = 3;
    let worker = |index: u64| {
        let hosts = Hosts::new(HOSTS).filter(Hosts::can_be_cut);
        let seeds = (first + index..first + count).step_by(WORKERS as usize);
        seeds.map(|seed| job(&program, hosts.as_ref(), seed)).collect::<Vec<_>>()
    };
    let outcomes = std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..WORKERS).map(|index| scope.spawn(move || worker(index))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect::<Vec<_>>()
    });

    let mut delays = BTreeMap::<Fault, Vec<Option<Duration>>>::new();
    outcomes.into_iter().for_each(|(fault, delay)| delays.entry(fault).or_default().push(delay));
    println!(
        "fault          jobs  timed  median s  slowest s  (peer timeout {PEER_TIMEOUT:?}, stall timeout {STALL_TIMEOUT:?})"
    );
    for (fault, delays) in delays {
        let mut timed: Vec<_> = delays.iter().flatten().map(Duration::as_secs_f64).collect();
        timed.sort_by(f64::total_cmp);
        let [median, slowest] =
            [timed.get(timed.len() / 2), timed.last()].map(|time| *time.unwrap_or(&f64::NAN));
        println!(
            "{:13}  {:4}  {:5}  {median:8.3}  {slowest:9.3}",
            format!("{fault:?}"),
            delays.len(),
            timed.len()
        );
    }
}
