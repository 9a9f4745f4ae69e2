//! `ringfuse run`, and what processes under it see of each other's ends.

use std::time::Duration;

use ringfuse::ReduceOp;
use rustix::process::{Pid, Signal, kill_process};

use super::program::{Running, finish, rank_program, ringfuse, summing_rank};
use crate::support::assert_mentions;

fn shell(ranks: &str, script: &str) -> super::program::Outcome {
    finish(&mut ringfuse(&["run", "-n", ranks, "--", "sh", "-c", script]))
}

#[test]
fn processes_reduce_on_each_transport() {
    let program = rank_program(|| summing_rank().and_then(|()| summing_rank()));
    for transport in ["shm", "TCP"] {
        finish(ringfuse(&["run", "-np", "3"]).args(&program).env("RINGFUSE_TRANSPORT", transport))
            .assert_summed(3);
    }
}

#[test]
fn launch_runs_one_rank_under_a_launcher() {
    let program = rank_program(|| {
        assert_eq!(ringfuse::launch(7, |comm| Ok::<_, ringfuse::Error>(comm.size()))?, [2]);
        Ok(())
    });
    finish(ringfuse(&["run", "-n", "2", "--"]).args(&program)).assert_success();
}

#[test]
fn the_variables_of_srun_and_torchrun_are_enough_on_one_host() {
    let program = rank_program(|| summing_rank().map(drop));
    let launchers = [
        "SLURM_PROCID=$rank SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=$PPID SLURM_STEP_ID=0",
        "RANK=$rank WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 TORCHELASTIC_RUN_ID=$PPID",
    ];
    for variables in launchers {
        let script = format!(
            "rank=$RINGFUSE_RANK; unset RINGFUSE_RANK RINGFUSE_SIZE RINGFUSE_JOB; {variables} exec \"$@\""
        );
        finish(ringfuse(&["run", "-n", "3", "sh", "-c", &script, "sh"]).args(&program))
            .assert_summed(3);
    }
}

#[test]
fn output_is_tagged_line_by_line_and_keeps_its_stream() {
    let outcome = shell(
        "2",
        "printf 'one '; printf 'line\\nunfinished'; echo \"$RINGFUSE_RANK of $RINGFUSE_SIZE\" >&2",
    );
    let sorted =
        |text: &str| text.lines().map(str::to_owned).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(
        sorted(&outcome.assert_success().stdout),
        sorted("[0] one line\n[0] unfinished\n[1] one line\n[1] unfinished")
    );
    assert_eq!(sorted(&outcome.stderr), sorted("[0] 0 of 2\n[1] 1 of 2"));
}

#[test]
fn flags_after_the_program_are_the_programs() {
    assert_eq!(
        finish(&mut ringfuse(&["run", "-n", "1", "echo", "x", "-np", "3", "--help"])).stdout,
        "[0] x -np 3 --help\n"
    );
}

#[test]
fn the_first_failure_ends_the_job_and_gives_its_status() {
    let outcome = shell("3", "[ $RINGFUSE_RANK = 1 ] && exit 7; trap '' TERM; exec sleep 1000");
    assert_eq!(outcome.code, Some(7));
    assert_mentions(outcome.stderr, &["rank 1 (pid ", "exit status: 7"]);
    assert_eq!(shell("2", "kill -KILL $$").code, Some(137));
}

#[test]
fn the_rank_that_failed_the_others_is_named_although_it_exits_last() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        if comm.rank() != 2 {
            comm.allgather("pids", &[std::process::id()])?;
            return comm.barrier();
        }
        let pids = comm.allgather("pids", &[0_u32; 0])?;
        let panic = move || {
            let _comm = comm;
            std::panic::resume_unwind(Box::new(()))
        };
        drop(std::thread::spawn(panic).join());
        while pids.as_slice().iter().any(|pid| std::fs::exists(format!("/proc/{pid}")).unwrap()) {
            std::thread::yield_now();
        }
        std::process::exit(42)
    });
    let outcome = finish(ringfuse(&["run", "-n", "3"]).args(&program));
    assert_eq!(outcome.code, Some(42));
    assert_mentions(outcome.stderr, &["ringfuse: rank 2 (pid "]);
}

/// The ranks ignore the signal, and have children and orphans. All share the launcher's output,
/// which `finish` reads to its end.
#[test]
fn nothing_outlives_the_launcher_whichever_half_gets_which_signal() {
    let script = "trap '' INT TERM; (setsid sleep 1000 &); sleep 1000 & echo ready $PPID; wait";
    for (signal, is_for_supervisor) in
        [(Signal::INT, false), (Signal::TERM, false), (Signal::KILL, false), (Signal::KILL, true)]
    {
        let arguments = ["run", "-n", "2", "--no-tags", "--grace", "100MS", "sh", "-c", script];
        let mut launcher = Running::start(&mut ringfuse(&arguments));
        let [_, line] = [(); 2].map(|()| launcher.expect("ready"));
        match is_for_supervisor {
            true => {
                kill_process(Pid::from_raw(line[6..].parse().unwrap()).unwrap(), signal).unwrap()
            }
            false => launcher.signal(signal),
        }
        assert_ne!(launcher.finish(), Some(0));
    }
}

#[test]
fn a_rank_that_leaves_first_is_named_although_another_panics_over_it() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        if comm.rank() == 1 {
            comm.barrier().unwrap();
        }
        drop(comm);
        std::process::exit(42)
    });
    assert_eq!(finish(ringfuse(&["run", "-n", "2"]).args(&program)).code, Some(42));
}

#[test]
fn nohup_protects_the_ranks() {
    let script = "kill -HUP $PPID $$; echo alive";
    let arguments = [super::program::RINGFUSE, "run", "-n", "1", "sh", "-c", script];
    let outcome = finish(std::process::Command::new("nohup").args(arguments));
    assert_eq!(outcome.assert_success().stdout, "[0] alive\n");
}

#[test]
fn signals_reach_the_ranks() {
    let script = "trap 'echo saved' USR1; trap 'exit 0' TERM; echo ready; while :; do sleep 1000 & wait; done";
    let mut launcher =
        Running::start(&mut ringfuse(&["run", "-n", "1", "--grace", "1h", "sh", "-c", script]));
    launcher.expect("[0] ready");
    launcher.signal(Signal::USR1);
    launcher.expect("[0] saved");
    launcher.signal(Signal::TERM);
    assert_eq!(launcher.finish(), Some(0));
}

#[test]
fn bad_command_lines_are_explained() {
    let missing = finish(&mut ringfuse(&["run", "-n", "2", "./no-such-program"]));
    assert_eq!(missing.code, Some(127));
    assert_mentions(missing.stderr, &["cannot start \"./no-such-program\""]);
    assert_mentions(
        finish(&mut ringfuse(&["run", "-n", "0", "true"])).stderr,
        &["0 is not in 1..=1024"],
    );
}

#[test]
fn a_process_that_vanishes_in_mid_transfer_is_named_by_the_others() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        let is_victim = std::env::var("VICTIM").unwrap() == comm.rank().to_string();
        for step in 0.. {
            let pending = comm.allreduce_async("x", vec![0.0_f32; 1 << 20], ReduceOp::Sum);
            if is_victim && step == 2 {
                // Status 0, so that the launcher leaves the others to find out for themselves.
                std::process::exit(0);
            }
            if let Err(error) = pending.wait() {
                println!("seen: {error}");
                break;
            }
        }
        Ok(())
    });
    for (transport, victim) in [("shm", "0"), ("shm", "2"), ("tcp", "0"), ("tcp", "2")] {
        let outcome = finish(
            ringfuse(&["run", "-n", "4"])
                .args(&program)
                .env("RINGFUSE_TRANSPORT", transport)
                .env("VICTIM", victim),
        );
        let seen: Vec<_> = outcome
            .assert_success()
            .stdout
            .lines()
            .filter(|line| line.contains("seen: "))
            .collect();
        assert_eq!(seen.len(), 3);
        seen.iter().for_each(|line| assert_mentions(line, &[&format!("rank {victim} (")]));
    }
}

#[test]
fn a_busy_rank_is_alive_and_a_stopped_one_is_not() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_secs(4));
        }
        comm.barrier()?;
        println!("passed the first barrier");
        if comm.rank() == 1 {
            signal_hook::low_level::raise(signal_hook::consts::SIGSTOP).unwrap();
        }
        comm.barrier()
    });
    let settings =
        [("RINGFUSE_PEER_TIMEOUT", "2s"), ("RINGFUSE_STALL_WARNING", "1s"), ("RINGFUSE_TYPO", "1")];
    let outcome = finish(ringfuse(&["run", "-n", "2"]).args(&program).envs(settings));
    assert_eq!(outcome.code, Some(1));
    assert_mentions(outcome.stdout, &["[0] passed the first barrier"]);
    let warnings = [
        "[0] ringfuse: warning: rank 0 has waited",
        "to submit barrier",
        "warning: RINGFUSE_TYPO is not a setting",
    ];
    assert_mentions(&outcome.stderr, &warnings);
    assert_mentions(&outcome.stderr, &["[0] error: rank 1 (", "has been unresponsive for 2s"]);
}
