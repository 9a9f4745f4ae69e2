//! Ranks that are killed, stopped or started twice, in jobs that no launcher supervises.

use std::process::Command;

use ringfuse::ReduceOp;
use rustix::process::Signal;
use support::assert_mentions;
use support::hosts::Hosts;

use super::program::{
    RINGFUSE, Running, assert_summed, finish, job_name, rank_program, summing_rank,
};

#[test]
fn any_rank_that_is_killed_or_panics_in_a_large_allreduce_is_named_and_no_drop_blocks() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        let set = comm.process_set(0..3)?;
        let mut values = vec![0.0_f32; 16 << 20];
        loop {
            let pending = set.allreduce_async("x", values, ReduceOp::Sum);
            println!("reducing");
            assert!(std::env::var("PANICS").unwrap() != comm.rank().to_string());
            values = pending.wait()?;
        }
    });
    for (transport, victim, panics) in
        [("shm", 0, false), ("shm", 1, true), ("tcp", 0, true), ("tcp", 2, false)]
    {
        let (job, panics) = (job_name(), if panics { victim.to_string() } else { String::new() });
        let settings =
            [("RINGFUSE_JOB", &job[..]), ("RINGFUSE_TRANSPORT", transport), ("PANICS", &panics)];
        let mut ranks = [0, 1, 2].map(|rank| Running::rank(&program, rank, 3, &settings));
        if panics.is_empty() {
            (0..2).for_each(|_| drop(ranks[victim].expect("reducing")));
            ranks[victim].signal(Signal::KILL);
        }
        let pid = format!("pid {})", ranks[victim].pid());
        let errors = (0..3).filter(|&rank| rank != victim).map(|rank| {
            let error = ranks[rank].expect("error: ");
            assert_eq!(ranks[rank].finish(), Some(1));
            error
        });
        let mut errors: Vec<_> = errors.collect();
        if !panics.is_empty() {
            // A panic drops the set and then the job's communicator. A rank may hear of either first.
            for error in &mut errors {
                *error = error.replace("allreduce \"x\" cannot finish: ", "");
                assert_mentions(error, &[&format!("{pid} panicked")]);
            }
        }
        assert_mentions(&errors[0], &[&format!("error: rank {victim} ("), &pid]);
        assert_eq!(errors[0], errors[1]);
    }
}

#[test]
fn a_second_or_restarted_process_never_replaces_a_rank() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        if comm.rank() == 0 {
            println!("started");
            return comm.allreduce("other", &mut [1], ReduceOp::Sum);
        }
        let pending = comm.allreduce_async("g", [1], ReduceOp::Sum);
        println!("submitted");
        pending.wait().map(|_| println!("g has completed"))
    });
    let job = job_name();
    let settings = [("RINGFUSE_JOB", &job[..]), ("RINGFUSE_START_TIMEOUT", "5s")];
    let start = |rank| Running::rank(&program, rank, 2, &settings);
    let mut ranks = [0, 1].map(start);
    ranks[0].expect("started");
    ranks[1].expect("submitted");
    for (rank, original) in ranks.iter().enumerate() {
        start(rank)
            .expect(&format!("another process (pid {}) is already rank {rank}", original.pid()));
    }
    ranks[1].signal(Signal::KILL);
    ranks[1].finish();
    let mut restarted = start(1);
    ranks[0].expect("error: rank 1 (");
    restarted.expect("error: rank 1 did not reach rank 0");
    assert!(!ranks[1].output().contains("completed"));
}

#[test]
fn a_rank_that_dies_or_freezes_while_the_job_starts_is_named() {
    // Two threads start as rank 1. When one is refused, the test knows that the other has
    // registered.
    let program = rank_program(|| {
        let second = std::env::var("RINGFUSE_RANK").unwrap() == "1";
        let start = || println!("ended: {}", ringfuse::init().unwrap_err());
        std::thread::scope(|scope| {
            second.then(|| scope.spawn(start));
            start();
        });
        Ok(())
    });
    for (signal, what) in [(Signal::KILL, "has crashed"), (Signal::STOP, "has been unresponsive")] {
        for victim in [0, 1] {
            let job = job_name();
            let settings = [("RINGFUSE_JOB", &job[..]), ("RINGFUSE_PEER_TIMEOUT", "2s")];
            // Rank 2 is never started, so the job stays in its start-up.
            let mut ranks = [0, 1].map(|rank| Running::rank(&program, rank, 3, &settings));
            ranks[1].expect("another process is already rank 1");
            ranks[victim].signal(signal);
            let who =
                [&format!("rank {victim} (")[..], &format!("pid {}) {what}", ranks[victim].pid())];
            assert_mentions(ranks[1 - victim].expect("ended: "), &who);
        }
    }
}

#[test]
fn a_process_of_another_run_is_refused_and_the_job_goes_on() {
    let program = rank_program(|| summing_rank().and_then(|()| summing_rank()));
    let Some(hosts) = Hosts::new(1) else { return };
    hosts.enter(0);
    let start = |rank, job| {
        let place =
            [("RINGFUSE_COORDINATOR", "127.0.0.1:29500"), ("RINGFUSE_SECRET", support::SECRET)];
        Running::rank(&program, rank, 2, &[place[0], place[1], ("RINGFUSE_JOB", job)])
    };
    let (mut first, mut stale) = (start(0, "today"), start(1, "yesterday"));
    stale.expect("belongs to the job \"yesterday\", but rank 0 to \"today\"");
    stale.finish();
    start(1, "today").expect("sum ok");
    first.expect("sum ok");
}

#[test]
fn a_job_needs_no_dev_shm_and_runs_with_one_warning_where_memory_cannot_be_shared() {
    #[expect(clippy::redundant_closure, reason = "the closure's type names this test")]
    let program = rank_program(|| summing_rank());
    let run = |wrapper: &[&str], setup: &str| {
        let script = format!("{setup} && exec \"$@\"");
        let words = [wrapper, &["sh", "-c", &script, "sh", RINGFUSE, "run", "-n", "3"]].concat();
        finish(Command::new(words[0]).args(&words[1..]).args(&program))
    };
    let outcome = run(&[], "ulimit -f 1");
    assert_summed(&outcome, 3);
    assert_eq!(outcome.stderr.matches("warning: ranks 0-2 cannot share memory").count(), 1);

    if Hosts::new(0).is_some() {
        let outcome = run(&["unshare", "--mount"], "mount -t tmpfs -o size=1m none /dev/shm");
        assert_summed(&outcome, 3);
        assert_eq!(outcome.stderr, "");
    }
}
