//! `ringfuse run --min-ranks`.

use std::process::Command;

use ringfuse::ReduceOp;
use rustix::process::{Signal, getpid, kill_process};

use crate::support::assert_mentions;
use crate::support::program::{Outcome, finish, rank_program};
use crate::trainee::unbox;

fn run(options: &str, program: &[String], variant: &str) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringfuse"));
    command.arg("run").args(options.split(' ')).arg("--").args(program);
    finish(command.env("TEST_VARIANT", variant).env("RINGFUSE_PEER_TIMEOUT", "3s"))
}

/// Threads, descriptors and resident KiB.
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
            // The least of each, since the last rank's leftovers are cleared in the background.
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
fn the_launcher_replaces_what_it_may_and_fails_only_with_the_job() {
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
        ("--min-ranks 1 --max-restarts 9", "mismatch", 1, "but rank 1 sent", ""),
        ("--min-ranks 1 --max-restarts 9", "late", 101, "saving has failed", "ends with 3"),
        ("--min-ranks 4", "", 1, "more than the 3 ranks", ""),
        ("--max-restarts 1", "", 2, "--min-ranks", ""),
    ] {
        let outcome = run(&format!("-np 3 {options}"), &program, variant);
        assert_eq!(outcome.code, Some(code), "{variant}: {outcome:?}");
        assert_mentions(&outcome.stderr, &[phrase]);
        assert_mentions(&outcome.stdout, &[ends]);
    }
}
