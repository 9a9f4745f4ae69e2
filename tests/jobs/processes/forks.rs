//! Ranks that fork, as data loaders do.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringfuse::{ErrorKind, ReduceOp};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use support::assert_mentions;

use super::program::{Running, finish, job_name, rank_program, ringfuse};

/// Returns the child's pid in the parent, and `None` in the child.
fn fork() -> Option<Pid> {
    // SAFETY: glibc keeps its allocator usable in the child, and other threads hold only ringfuse's locks.
    Pid::from_raw(unsafe { libc::fork() })
}

#[test]
fn a_child_can_use_nothing_and_its_exit_harms_nothing() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        let (set, mut shared) = (comm.process_set([0, 1])?, comm.shared_buffer(100_000)?);
        shared.fill(1_u32);
        // This operation is pending on rank 0 during the fork. Rank 1 submits it after the barrier.
        let early = (comm.rank() == 0).then(|| comm.allreduce_async("late", [1], ReduceOp::Sum));
        let Some(child) = fork() else {
            let error = set.allreduce("x", &mut [1], ReduceOp::Sum).unwrap_err();
            assert_mentions(&error, &["forked child"]);
            let errors = [comm.barrier().err(), comm.join().err(), comm.close().err()];
            assert!(errors.iter().all(|error| error.as_ref().unwrap().kind() == ErrorKind::Closed));
            assert!(early.is_none_or(|early| early.wait().is_err()));
            return Ok(());
        };
        assert_eq!(
            waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(),
            Some(0)
        );
        comm.barrier()?;
        assert_eq!(
            early.unwrap_or_else(|| comm.allreduce_async("late", [1], ReduceOp::Sum)).wait()?,
            [2]
        );
        set.allreduce("x", &mut shared, ReduceOp::Sum)?;
        assert!(shared.iter().all(|&value| value == 2));
        Ok(())
    });
    for transport in ["shm", "tcp"] {
        finish(ringfuse(&["run", "-n", "2"]).args(&program).env("RINGFUSE_TRANSPORT", transport))
            .assert_success();
    }
}

/// The threads stand for the engine, which takes the same locks for a moment now and then.
#[test]
fn a_child_waits_for_no_lock_that_was_held_at_the_fork() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        comm.allreduce("x", &mut [1], ReduceOp::Sum)?;
        let pending = comm.receive_async(0, 0, 0);
        let progress = ringfuse::erased::progress_to_end(&pending);
        let is_over = AtomicBool::new(false);
        let repeat = |call: &dyn Fn()| {
            while !is_over.load(Relaxed) {
                call();
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| repeat(&|| drop(comm.stats())));
            scope.spawn(|| repeat(&|| progress.set_timeout(Duration::MAX)));
            for _ in 0..30 {
                let Some(child) = fork() else {
                    progress.set_timeout(Duration::MAX);
                    let has_failed = progress.outcome().is_some_and(|it| it.is_err());
                    let is_right =
                        comm.stats().operations() == 0 && has_failed && pending.wait().is_err();
                    std::process::exit((!is_right).into());
                };
                let status = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1;
                if status.exit_status() != Some(0) {
                    std::process::exit(2);
                }
            }
            is_over.store(true, Relaxed);
        });
        Ok(())
    });
    finish(ringfuse(&["run", "-n", "1"]).args(&program)).assert_success();
}

#[test]
fn a_killed_parent_is_noticed_while_its_child_lives() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        let pids = comm.allgather("pids", &[std::process::id()])?;
        if comm.rank() == 0 {
            return comm.barrier();
        }
        if fork().is_some() {
            println!("forked");
        }
        // The parent and the child both keep running until rank 0 has exited.
        while std::fs::exists(format!("/proc/{}", pids.as_slice()[0])).unwrap() {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    });
    for transport in ["shm", "tcp"] {
        let job = job_name();
        let settings = [
            ("RINGFUSE_JOB", &job[..]),
            ("RINGFUSE_TRANSPORT", transport),
            ("RINGFUSE_PEER_TIMEOUT", "never"),
        ];
        let [mut other, mut parent] =
            [0, 1].map(|rank| Running::rank(&program, rank, 2, &settings));
        parent.expect("forked");
        parent.signal(Signal::KILL);
        assert_mentions(other.expect("error: "), &["rank 1 (", "has crashed"]);
        other.finish();
        parent.finish();
    }
}
