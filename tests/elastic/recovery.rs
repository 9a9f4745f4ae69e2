//! How an elastic job on one host recovers from lost ranks and admits new ones.

use std::collections::{HashMap, HashSet};

use ringfuse::training::Sampler;
use ringfuse::{ErrorKind, ReduceOp};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use support::assert_mentions;
use support::program::rank_program;

use crate::training_job::{Job, SAMPLES, State, step_in, train, unbox};

#[test]
fn two_ranks_go_on_after_one_kill_during_a_step_and_another_during_the_recovery() {
    let program = rank_program(|| train());
    for transport in ["shm", "tcp"] {
        let job = Job::new(&program, 4, 2).set("RINGFUSE_TRANSPORT", transport);
        let mut ranks = job.start_all();
        let committed = step_in(&ranks[1].expect("committed step"));
        // The recovery cannot end while it waits for rank 1.
        ranks[1].signal(Signal::STOP);
        ranks[0].signal(Signal::KILL);
        ranks[2..].iter_mut().for_each(|rank| drop(rank.expect("interrupted: rank 0")));
        ranks[1].signal(Signal::KILL);
        for (rank, process) in ranks[2..].iter_mut().enumerate() {
            assert!(step_in(&process.expect(&format!("rank {rank} of 2 goes on"))) >= committed);
        }
        job.finish(&mut ranks[2..]);
        assert_mentions(ranks[2].output(), &["the job goes on as generation", "it has lost"]);
    }
}

#[test]
fn below_the_minimum_a_newcomer_becomes_rank_0_and_takes_a_survivors_state() {
    let program = rank_program(|| train());
    let job = Job::new(&program, 2, 2);
    let mut ranks = job.start_all();
    let committed = step_in(&ranks[1].expect("committed step"));
    ranks[0].signal(Signal::KILL);
    ranks[1].expect("interrupted: rank 0");
    ranks[0] = job.start(0);
    let step = step_in(&ranks[0].expect("rank 0 of 2 goes on"));
    assert!(step >= committed);
    ranks[1].expect(&format!("rank 1 of 2 goes on from step {step}"));
    job.finish(&mut ranks);
}

#[test]
fn below_the_minimum_the_job_fails_at_the_start_timeout() {
    let program = rank_program(|| train());
    let job = Job::new(&program, 3, 3).set("RINGFUSE_START_TIMEOUT", "5s");
    let mut ranks = job.start_all();
    ranks[0].signal(Signal::KILL);
    for rank in &mut ranks[1..] {
        assert_mentions(rank.expect("error: "), &["has 2 ranks and needs 3"]);
        assert_eq!(rank.finish(), Some(1));
    }
}

#[test]
fn each_sample_is_in_one_committed_step_while_the_size_goes_3_2_4() {
    let program = rank_program(|| {
        let (job, mut state) = (ringfuse::elastic::init()?, State::new());
        let ran = job.run(&mut state, |attempt, state| {
            let comm = attempt.communicator();
            println!("size {} goes on from step {}", comm.size(), state.steps);
            for (batch, done) in Sampler::new(SAMPLES).batches(comm, 0, state.done, 4) {
                while state.done >= 60 && comm.size() < 4 {
                    attempt.commit(state)?;
                }
                state.step(comm, &batch, done)?;
                // The rank dies after the step but before its commit, so the step must be repeated.
                if done == 36 && comm.size() == 3 && comm.rank() == 1 {
                    kill_process(getpid(), Signal::KILL).unwrap();
                }
                attempt.commit(state)?;
                println!("{done} are done");
            }
            Ok(())
        });
        ran.map_err(unbox)?;
        state.end_epoch();
        println!("ends with {} steps", state.steps);
        Ok(())
    });
    let job = Job::new(&program, 3, 2);
    let mut ranks = job.start_all();
    ranks[0].expect("size 2 goes on from step 2");
    ranks[0].expect("64 are done");
    ranks[1] = job.start(1);
    ranks.push(job.start(3));
    ranks[3].expect("size 4 goes on from step 7");
    job.finish(&mut ranks);
}

#[test]
fn a_frozen_rank_that_wakes_after_it_was_dropped_changes_nothing() {
    let program = rank_program(|| train());
    for have_ended in [false, true] {
        let job = Job::new(&program, 3, 1).set("RINGFUSE_PEER_TIMEOUT", "2s");
        let mut ranks = job.start_all();
        ranks[0].signal(Signal::STOP);
        ranks[1].expect("rank 0 of 2 goes on");
        if have_ended {
            // Rank 0 then finds all others dead, and alone would be a quorum. Only their last
            // recorded state tells it that they have gone on.
            job.finish(&mut ranks[1..]);
        }
        ranks[0].signal(Signal::CONT);
        assert_mentions(ranks[0].expect("error: "), &["has gone on without this process"]);
        assert!(!ranks[0].output().contains("of 1 goes on"));
        if !have_ended {
            job.finish(&mut ranks[1..]);
            assert_eq!(ranks[1].output().matches("goes on from").count(), 2);
        }
    }
}

#[test]
fn a_newcomer_with_other_settings_is_refused_and_the_job_is_not_disturbed() {
    let program = rank_program(|| train());
    let mut job = Job::new(&program, 2, 1);
    let mut ranks = job.start_all();
    job = job.set("RINGFUSE_FUSION_THRESHOLD", "1");
    assert_mentions(job.start(2).expect("error: "), &["RINGFUSE_FUSION_THRESHOLD", "is 1 here"]);
    job.finish(&mut ranks);
    assert!(!ranks[0].output().contains("interrupted"));
}

#[test]
fn an_initial_rank_that_never_starts_is_named() {
    let program = rank_program(|| train());
    let job = Job::new(&program, 2, 1).set("RINGFUSE_START_TIMEOUT", "2s");
    assert_mentions(job.start(0).expect("error: "), &["rank 1 of 2 did not start"]);
}

#[test]
fn a_mismatch_and_an_old_process_set_are_errors_and_are_not_retried() {
    let program = rank_program(|| {
        let (job, mut attempts, mut old) = (ringfuse::elastic::init()?, 0, None);
        let is_mismatch = std::env::var("TEST_BUG").unwrap() == "mismatch";
        if !is_mismatch {
            old = Some(job.communicator().process_set([0, 1])?);
            // A rank that is still making the set would get an error from the other's regrouping.
            let _ = job.communicator().barrier();
            job.regroup()?;
        }
        let failure = job.run(&mut (), |attempt, ()| {
            attempts += 1;
            let comm = attempt.communicator();
            Ok(old.as_ref().unwrap_or(comm).allreduce(
                "x",
                &mut vec![0; comm.rank()],
                ReduceOp::Sum,
            )?)
        });
        let error = unbox(failure.unwrap_err());
        let kind = if is_mismatch { ErrorKind::Mismatch } else { ErrorKind::Superseded };
        assert_eq!((error.kind(), attempts), (kind, 1));
        Err(error)
    });
    for (bug, phrase) in [("mismatch", "but rank 1 sent"), ("old set", "Make process sets anew")] {
        let job = Job::new(&program, 2, 1).set("TEST_BUG", bug);
        for mut rank in [job.start(0), job.start(1)] {
            assert_mentions(rank.expect("error: "), &[phrase]);
        }
    }
}

#[test]
fn closing_a_process_set_that_another_rank_needs_is_not_retried_for_ever() {
    let program = rank_program(|| {
        let ran = ringfuse::elastic::init()?.run(&mut (), |attempt, ()| {
            let comm = attempt.communicator();
            let all = comm.process_set(0..comm.size())?;
            Ok(if comm.rank() == 0 { all.barrier() } else { Ok(()) }?)
        });
        ran.map_err(unbox)
    });
    let job = Job::new(&program, 2, 1);
    let mut ranks = [job.start(0), job.start(1)];
    assert_mentions(ranks[0].expect("error: "), &["has closed this process set"]);
}

#[test]
fn a_restarted_sole_founder_is_admitted_to_the_running_job_instead_of_starting_another() {
    let program = rank_program(|| train());
    let job = Job::new(&program, 1, 1);
    let mut ranks = job.start_all();
    ranks.push(job.start(1));
    let committed = step_in(&ranks[1].expect("committed step"));
    ranks[0].signal(Signal::KILL);
    ranks[1].expect("rank 0 of 1 goes on");
    ranks[0] = job.start(0);
    assert!(step_in(&ranks[0].expect("goes on from step")) >= committed);
    job.finish(&mut ranks);
}

#[test]
fn a_restarted_sole_founder_starts_no_job_while_a_member_is_frozen() {
    let program = rank_program(|| train());
    let mut job = Job::new(&program, 1, 1);
    let mut ranks = job.start_all();
    ranks.push(job.start(1));
    ranks[1].expect("committed step");
    ranks[0].signal(Signal::KILL);
    ranks[1].expect("rank 0 of 1 goes on");
    ranks[1].signal(Signal::STOP);
    job = job.set("RINGFUSE_START_TIMEOUT", "2s");
    assert_mentions(job.start(0).expect("error: "), &["no new job can start"]);
    ranks[1].signal(Signal::CONT);
    job.finish(&mut ranks[1..]);
}

#[test]
fn states_that_differ_are_refused_but_the_order_of_a_hash_table_does_not_count() {
    #[derive(Default, Serialize, Deserialize)]
    struct Tables {
        counts: HashMap<(u32, u32), HashSet<u32>>,
        order: Vec<usize>,
    }
    let program = rank_program(|| {
        let ran = ringfuse::elastic::init()?.run(&mut Tables::default(), |attempt, state| {
            let comm = attempt.communicator();
            if comm.size() == 3 {
                state.counts = (0..50).map(|key| ((key, key), (0..key).collect())).collect();
                attempt.commit(state)?;
                state.order = if comm.rank() == 1 { vec![1, 2] } else { vec![2, 1] };
                let error = attempt.commit(state).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Mismatch);
                assert_mentions(error, &["field `order`", "between ranks 0, 2 and rank 1"]);
                comm.barrier()?;
                if comm.rank() == 2 {
                    kill_process(getpid(), Signal::KILL).unwrap();
                }
                comm.barrier()?;
            }
            assert_eq!((state.counts.len(), state.order.len()), (50, 0));
            Ok(())
        });
        ran.map_err(unbox)
    });
    let job = Job::new(&program, 3, 2);
    let [mut first, _second, _lost] = [0, 1, 2].map(|rank| job.start(rank));
    assert_eq!(first.finish(), Some(0), "{}", first.output());
}

#[test]
fn a_newcomer_that_is_in_an_earlier_run_than_the_job_is_refused() {
    let program = rank_program(|| {
        let (job, stop) = (ringfuse::elastic::init()?, std::env::var("TEST_STOP").unwrap());
        job.run(&mut (), |_, ()| Ok(())).map_err(unbox)?;
        let ran = job.run(&mut (), |attempt, state| {
            println!("goes on from step 0");
            while !std::fs::exists(&stop)? {
                attempt.commit(state)?;
            }
            Ok(())
        });
        ran.map_err(unbox).inspect(|()| println!("ends with success"))
    });
    let job = Job::new(&program, 1, 1);
    let mut ranks = job.start_all();
    assert_mentions(job.start(1).expect("error: "), &["first call of Job::run"]);
    job.finish(&mut ranks);
}
