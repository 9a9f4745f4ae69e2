//! Elastic jobs under `ringfuse run --min-ranks`, which restarts the ranks that fail.

use std::process::Command;

use ringfuse::ReduceOp;
use rustix::process::{Signal, getpid, kill_process};
use support::assert_mentions;
use support::program::{Outcome, finish, rank_program};

use crate::training_job::unbox;

fn run(options: &str, program: &[String], variant: &str) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringfuse"));
    command.arg("run").args(options.split(' ')).arg("--").args(program);
    finish(command.env("TEST_VARIANT", variant).env("RINGFUSE_PEER_TIMEOUT", "3s"))
}

/// This process's threads, file descriptors and KiB of resident memory.
fn resources() -> [usize; 3] {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    let resident: usize = pages.split(' ').nth(1).unwrap().parse().unwrap();
    [count("/proc/self/task"), count("/proc/self/fd"), resident * rustix::param::page_size() / 1024]
}

#[test]
fn fifty_recoveries_fail_every_handle_and_leak_nothing() {
    let program = rank_program(|| {
        let (job, mut used) = (ringfuse::elastic::init()?, Vec::new());
        let ran = job.run(&mut 0, |attempt, recoveries| {
            let comm = attempt.communicator();
            if *recoveries == 50 {
                return Ok(());
            }
            used.push(resources());
            *recoveries += 1;
            attempt.commit(recoveries)?;
            let submit = |name: usize| {
                comm.allreduce_async(&name.to_string(), vec![1.0_f32; 100_000], ReduceOp::Sum)
            };
            let pending: Vec<_> = (0..if comm.rank() == 0 { 10 } else { 0 }).map(submit).collect();
            if comm.barrier().is_ok() && comm.rank() == 1 {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            let errors: Vec<_> = pending.into_iter().map(|one| one.wait().unwrap_err()).collect();
            Err(errors[9].clone().into())
        });
        ran.map_err(unbox)?;
        if job.communicator().rank() == 0 {
            // Take the minimum over several attempts, because the resources of the previous
            // generation are freed in the background.
            let least = |attempts: &[[usize; 3]]| {
                [0, 1, 2].map(|kind| attempts.iter().map(|it| it[kind]).min().unwrap())
            };
            let (early, late) = (least(&used[5..15]), least(&used[40..]));
            println!("threads, descriptors and KiB: {early:?} and then {late:?}");
            assert!(late[0] <= early[0] && late[1] <= early[1] + 4 && late[2] <= early[2] + 8192);
        }
        Ok(())
    });
    let outcome = run("-n 2 --min-ranks 2 --max-restarts 50", &program, "");
    assert_eq!(outcome.assert_success().stderr.matches("it starts again").count(), 50);
    assert_mentions(&outcome.stdout, &["and then"]);
    print!("{}", outcome.stdout);
}

#[test]
fn the_launcher_restarts_ranks_within_its_limit_and_fails_only_if_the_job_fails() {
    let program = rank_program(|| {
        let (job, variant) = (ringfuse::elastic::init()?, std::env::var("TEST_VARIANT").unwrap());
        let ran = job.run(&mut (), |attempt, ()| {
            let comm = attempt.communicator();
            let signal = if variant == "freeze" { Signal::STOP } else { Signal::KILL };
            match &variant[..] {
                "mismatch" => comm.allreduce("x", &mut vec![0; comm.rank()], ReduceOp::Sum)?,
                "kill" | "freeze"
                    if job.is_founder()
                        && comm.size() == 3
                        && job.generation() == 0
                        && comm.rank() == 0 =>
                {
                    kill_process(getpid(), signal).unwrap();
                    // The process stops only when its main thread next runs.
                    loop {
                        std::thread::park();
                    }
                }
                _ => {}
            }
            comm.barrier()?;
            while variant == "freeze" && comm.size() < 3 {
                attempt.commit(&())?;
            }
            Ok((comm.rank(), comm.size()))
        });
        let (rank, size) = ran.map_err(unbox)?;
        println!("ends with {size}");
        assert!(variant != "late" || rank != 0, "saving has failed");
        Ok(())
    });
    for (options, variant, code, phrase, ends) in [
        ("--min-np 2", "kill", 0, "it is not replaced", "ends with 2"),
        ("--min-ranks 2 --max-restarts 1", "kill", 0, "it starts again", "ends with"),
        ("--min-ranks 2 --max-restarts 1", "freeze", 0, "it starts again", "ends with 3"),
        ("--min-ranks 1 --max-restarts 3", "mismatch", 1, "but rank 1 sent", ""),
        ("--min-ranks 1 --max-restarts 9", "late", 101, "saving has failed", "ends with 3"),
        ("--min-ranks 4", "", 1, "more than the 3 ranks", ""),
    ] {
        let outcome = run(&format!("-np 3 {options}"), &program, variant);
        assert_eq!(outcome.code, Some(code), "{variant}: {outcome:?}");
        assert_mentions(&outcome.stderr, &[phrase]);
        assert_mentions(&outcome.stdout, &[ends]);
    }
}

/// Rank 1 is killed and replaced. Then rank 0, which alone has the state, is killed too: while the
/// newcomer waits, or when it has been admitted but has not got the state yet.
#[test]
fn a_job_that_has_only_newcomers_left_starts_again_from_its_checkpoint() {
    let program = rank_program(|| {
        let (job, variant) = (ringfuse::elastic::init()?, std::env::var("TEST_VARIANT").unwrap());
        let checkpoint = std::env::var("TEST_CHECKPOINT").unwrap();
        let mut state = std::fs::read_to_string(&checkpoint).unwrap();
        if job.is_founder() && state.is_empty() {
            // Both have now read the empty checkpoint, even if rank 1's death fails the barrier.
            let _ = job.communicator().barrier();
            if job.communicator().rank() == 0 {
                std::fs::write(&checkpoint, "step 7").unwrap();
                while !job.has_newcomers() {
                    std::thread::yield_now();
                }
                if variant == "admitted" {
                    job.regroup()?;
                }
            }
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        let ran = job.run(&mut state, |attempt, state| {
            println!("{} ranks resume at {state}", attempt.communicator().size());
            Ok(())
        });
        ran.map_err(unbox)
    });
    for variant in ["waiting", "admitted"] {
        let checkpoint = tempfile::NamedTempFile::new().unwrap();
        let path = checkpoint.path().display();
        let options = format!("-n 2 --min-ranks 1 --max-restarts 1 -x TEST_CHECKPOINT={path}");
        let outcome = run(&options, &program, variant);
        assert_mentions(&outcome.assert_success().stdout, &["2 ranks resume at step 7"]);
        assert_mentions(&outcome.stderr, &["all ranks start again"]);
    }
}

/// Each founder whose rank is in `TEST_VARIANT` hangs in the first step, while its engine lives on.
fn train_with_hung_ranks() -> ringfuse::Result<()> {
    let (job, hung) = (ringfuse::elastic::init()?, std::env::var("TEST_VARIANT").unwrap());
    let ran = job.run(&mut (), |attempt, ()| {
        let comm = attempt.communicator();
        if job.generation() == 0 && hung.contains(&comm.rank().to_string()) {
            loop {
                std::thread::park();
            }
        }
        comm.barrier()?;
        while comm.size() < 3 {
            attempt.commit(&())?;
        }
        Ok(comm.size())
    });
    ran.map(|size| println!("ends with {size}")).map_err(unbox)
}

#[test]
fn a_hung_rank_is_killed_and_replaced_and_a_job_that_stays_too_small_ends() {
    #[expect(clippy::redundant_closure, reason = "the closure's type names this test")]
    let program = rank_program(|| train_with_hung_ranks());
    for hung in ["2", "0"] {
        let outcome =
            run("-n 3 --min-ranks 2 --max-restarts 1 -x RINGFUSE_STALL_TIMEOUT=3s", &program, hung);
        assert_eq!(outcome.assert_success().stdout.matches("ends with 3").count(), 3);
        assert_mentions(
            &outcome.stderr,
            &[&format!("rank {hung} hung until the stall timeout, so it is killed")],
        );
    }
    let options = "-n 3 --min-ranks 2 --elastic-timeout 5 -x RINGFUSE_STALL_TIMEOUT=2s";
    let outcome = run(options, &program, "12");
    assert_eq!(outcome.code, Some(1));
    assert_mentions(&outcome.stderr, &["has 1 rank and needs 2"]);
}

#[test]
fn the_launcher_ends_a_job_whose_last_rank_is_stuck_below_the_minimum() {
    let program = rank_program(|| {
        let job = ringfuse::elastic::init()?;
        if job.communicator().rank() == 0 {
            job.communicator().barrier()?;
            std::process::exit(7);
        }
        job.communicator().barrier()?;
        loop {
            std::thread::park();
        }
    });
    let outcome = run("-n 2 --min-ranks 2 --elastic-timeout 4", &program, "");
    assert_eq!(outcome.code, Some(1));
    assert_mentions(&outcome.stderr, &["has had fewer than 2 ranks"]);
}

#[test]
fn a_low_soft_limit_on_open_files_is_raised_and_a_low_hard_limit_is_named() {
    let program = rank_program(|| ringfuse::elastic::init()?.communicator().barrier());
    let run = |limit| {
        let script = format!(r#"ulimit {limit} 64; exec "$0" run -n 16 --min-ranks 2 "$@""#);
        finish(
            Command::new("bash")
                .args(["-c", &script, env!("CARGO_BIN_EXE_ringfuse")])
                .args(&program),
        )
    };
    run("-Sn").assert_success();
    assert_mentions(run("-n").stderr, &["the hard limit is 64", "ulimit -n 128"]);
}

#[test]
fn a_stall_that_no_eviction_can_end_ends_the_job_although_a_rank_never_exits() {
    let program = rank_program(|| {
        let ran = ringfuse::elastic::init()?.run(&mut (), |attempt, ()| {
            let comm = attempt.communicator();
            let pending = comm.allreduce_async(&comm.rank().to_string(), [1], ReduceOp::Sum);
            while comm.rank() == 1 {
                std::thread::park();
            }
            Ok(pending.wait()?)
        });
        ran.map(drop).map_err(unbox)
    });
    let outcome = run("-n 2 --min-ranks 1 -x RINGFUSE_STALL_TIMEOUT=2s", &program, "");
    assert_eq!(outcome.code, Some(1));
    assert_mentions(&outcome.stderr, &["because the job has stalled"]);
}
