//! Jobs under the mpirun of Open MPI and that of MPICH. These tests must pass in every build:
//! without the `mpi` feature, built for the launcher's MPI, and built for the other MPI.

use std::process::Command;

use support::assert_mentions;
use support::skip::skip;

use super::program::{assert_summed, finish, rank_program, summing_rank};

/// Open MPI's launcher, under its Debian name, with flags that keep its traffic on this host.
pub fn open_mpi(ranks: usize) -> Option<Command> {
    installed(
        "mpirun.openmpi",
        ranks,
        &[
            "--allow-run-as-root",
            "--oversubscribe",
            "--mca",
            "btl",
            "self,vader",
            "--mca",
            "oob_tcp_if_include",
            "lo",
        ],
    )
}

pub fn mpich(ranks: usize) -> Option<Command> {
    installed("mpirun.mpich", ranks, &["-hosts", "127.0.0.1"])
}

fn installed(name: &str, ranks: usize, flags: &[&str]) -> Option<Command> {
    if let Err(why) = Command::new(name).arg("--version").output() {
        skip(format!("{name} cannot be started: {why}"));
        return None;
    }
    let mut command = Command::new(name);
    command.args(flags).args(["-np", &ranks.to_string()]);
    Some(command)
}

#[test]
fn either_mpirun_gives_the_true_size_also_for_a_second_job() {
    let program = rank_program(|| summing_rank().and_then(|()| summing_rank()));
    for mut mpirun in [open_mpi(4), mpich(4)].into_iter().flatten() {
        assert_summed(&finish(mpirun.args(&program)), 4);
    }
}

#[test]
fn a_rank_that_closes_early_fails_the_job_with_advice() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        if comm.rank() == 1 { Ok(()) } else { comm.barrier() }
    });
    for mut mpirun in [open_mpi(3), mpich(3)].into_iter().flatten() {
        let outcome = finish(mpirun.args(&program));
        assert_ne!(outcome.code, Some(0));
        assert_mentions(outcome.stderr, &["barrier cannot finish: rank 1 (", "join()"]);
    }
}

#[test]
fn the_background_thread_is_not_pinned_with_the_trainer() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        // No caller waits for this barrier, so only the background thread can finish it. That
        // thread has therefore set its affinity by the time the loop ends.
        let barrier = comm.barrier_async();
        while !barrier.is_done() {
            std::thread::yield_now();
        }
        let cpus = |thread: Option<rustix::process::Pid>| {
            rustix::thread::sched_getaffinity(thread).unwrap().count()
        };
        let is_engine = |task: &std::path::PathBuf| {
            std::fs::read_to_string(task.join("comm"))
                .is_ok_and(|name| name.trim() == format!("ringfuse-{}", comm.rank()))
        };
        let task = std::fs::read_dir("/proc/self/task")
            .unwrap()
            .map(|task| task.unwrap().path())
            .find(is_engine)
            .unwrap();
        let engine = rustix::process::Pid::from_raw(
            task.file_name().unwrap().to_str().unwrap().parse().unwrap(),
        );
        assert_eq!(cpus(None), 1);
        assert!(cpus(engine) >= cpus(rustix::process::getppid()));
        Ok(())
    });
    if let Some(mut mpirun) = open_mpi(2) {
        finish(mpirun.args(["--bind-to", "hwthread:overload-allowed"]).args(&program))
            .assert_success();
    }
}
