//! Ranks that fork, as data loaders do.
#![allow(unsafe_code)]

use ringfuse::{ErrorKind, ReduceOp};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use support::assert_mentions;

use super::program::{Running, finish, job_name, rank_program, ringfuse};

/// Returns the child's pid in the parent, and `None` in the child.
fn fork() -> Option<Pid> {
    // SAFETY: glibc keeps its allocator usable in the child, and the test's other threads are idle.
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
            std::thread::sleep(std::time::Duration::from_millis(10));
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
