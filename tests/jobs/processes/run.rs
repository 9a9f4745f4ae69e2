//! `ringfuse run`, and how the ranks that it has started learn that one of them has ended.

use std::time::Duration;

use ringfuse::ReduceOp;
use rustix::process::{Signal, kill_process};
use support::assert_mentions;

use super::program::{
    Running, assert_summed, finish, last_word_as_pid, rank_program, ringfuse, summing_rank,
};

fn shell(ranks: &str, script: &str) -> super::program::Outcome {
    finish(&mut ringfuse(&["run", "-n", ranks, "--", "sh", "-c", script]))
}

#[test]
fn processes_reduce_on_each_transport() {
    let program = rank_program(|| summing_rank().and_then(|()| summing_rank()));
    for transport in ["shm", "TCP"] {
        assert_summed(
            &finish(
                ringfuse(&["run", "-np", "3"]).args(&program).env("RINGFUSE_TRANSPORT", transport),
            ),
            3,
        );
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
        assert_summed(
            &finish(ringfuse(&["run", "-n", "3", "sh", "-c", &script, "sh"]).args(&program)),
            3,
        );
    }
}

#[test]
fn ranks_get_the_variables_of_torchrun_and_none_of_an_outer_job() {
    let program = rank_program(|| {
        let get = |name| std::env::var(name).unwrap();
        let comm = ringfuse::init()?;
        assert_eq!(["RANK", "LOCAL_RANK"].map(get), [comm.rank(); 2].map(|it| it.to_string()));
        assert_eq!(
            ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"].map(get),
            ["2", "2", "127.0.0.1"]
        );
        assert_eq!(["TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"].map(get), ["0"; 2]);
        let stale = ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "GROUP_RANK"];
        assert_eq!(stale.map(std::env::var_os), [None, None, None]);
        let port: u16 = get("MASTER_PORT").parse().unwrap();
        assert_eq!(comm.allgather("port", &port)?.as_slice(), [port; 2]);
        assert_eq!(port == 1, get("TEST_KEEPS_PORT") == "yes");
        if comm.rank() == 0 && port != 1 {
            std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
        }
        Ok(())
    });
    let outer = "MASTER_PORT=1 MASTER_ADDR=a RANK=5 WORLD_SIZE=8 GROUP_RANK=1 TORCHELASTIC_RUN_ID=a \
                 TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RESTART_COUNT=4";
    let nested = "MASTER_PORT=1 RINGFUSE_LAUNCHER=outer";
    for (variables, keeps_port) in
        [("MASTER_PORT=", "no"), ("MASTER_PORT=1", "yes"), (outer, "no"), (nested, "no")]
    {
        let mut command = ringfuse(&["run", "-n", "2", "--"]);
        command.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
        finish(command.env("TEST_KEEPS_PORT", keeps_port).args(&program)).assert_success();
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
fn flags_after_the_program_are_passed_to_the_program() {
    assert_eq!(
        finish(&mut ringfuse(&["run", "-n", "1", "echo", "x", "-np", "3", "--help"])).stdout,
        "[0] x -np 3 --help\n"
    );
}

#[test]
fn the_first_failure_ends_the_job_and_gives_its_status() {
    let script = "[ $RINGFUSE_RANK = 1 ] && exit 7; trap '' TERM; exec sleep 1000";
    let outcome =
        finish(&mut ringfuse(&["run", "-n", "3", "--grace", "100ms", "sh", "-c", script]));
    assert_eq!(outcome.code, Some(7));
    assert_mentions(outcome.stderr, &["rank 1 (pid ", "exit status: 7"]);
    assert_eq!(shell("2", "kill -KILL $$").code, Some(137));
}

#[test]
fn the_rank_that_caused_the_failure_is_named_although_it_exits_last() {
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

/// The ranks ignore the signal, and have children and orphans. All of those hold the launcher's output
/// open, and `finish` reads that output to its end, so it returns only when all are gone.
#[test]
fn no_process_survives_a_signal_to_the_launcher_or_to_its_supervisor() {
    let script = "trap '' INT TERM; (setsid sleep 1000 &); sleep 1000 & echo ready $PPID; wait";
    for (signal, is_for_supervisor) in
        [(Signal::INT, false), (Signal::TERM, false), (Signal::KILL, false), (Signal::KILL, true)]
    {
        let arguments = ["run", "-n", "2", "--no-tags", "--grace", "100MS", "sh", "-c", script];
        let mut launcher = Running::start(&mut ringfuse(&arguments));
        let [_, line] = [(); 2].map(|()| launcher.expect("ready"));
        match is_for_supervisor {
            true => kill_process(last_word_as_pid(&line), signal).unwrap(),
            false => launcher.signal(signal),
        }
        assert_ne!(launcher.finish(), Some(0));
    }
}

#[test]
fn a_rank_that_leaves_first_is_named_although_another_panics_as_a_result() {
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

/// The save ends only after the launcher has said that it is still waiting.
#[test]
fn by_default_a_save_may_take_long_after_a_signal_or_a_failure() {
    let script = "trap 'exit 0' USR1; trap 'echo saving' TERM; echo ready $$; \
                  while :; do sleep 1000 & wait; done";
    let jobs = [false, true].map(|has_failure| {
        let arguments = ["run", "-n", "2", "--no-tags", "sh", "-c", script];
        let mut launcher = Running::start(&mut ringfuse(&arguments));
        let [_, line] = [(); 2].map(|()| launcher.expect("ready"));
        match has_failure {
            true => kill_process(last_word_as_pid(&line), Signal::KILL).unwrap(),
            false => launcher.signal(Signal::TERM),
        }
        launcher
    });
    for (mut launcher, (code, time)) in jobs.into_iter().zip([(0, "is 10m"), (128 + 9, "is 1m")]) {
        launcher.expect("saving");
        assert_mentions(launcher.expect("still running"), &[time, "--grace"]);
        launcher.signal(Signal::USR1);
        assert_eq!(launcher.finish(), Some(code));
    }
}

#[test]
fn a_stopped_rank_does_not_use_up_the_grace_period() {
    let script = "(until grep -q 'T (stopped)' /proc/$$/status; do sleep 0.01; done; echo stopped) & \
                  kill -STOP $$";
    let mut launcher =
        Running::start(&mut ringfuse(&["run", "-n", "1", "--grace", "1h", "sh", "-c", script]));
    launcher.expect("stopped");
    launcher.signal(Signal::TERM);
    assert_eq!(launcher.finish(), Some(128 + 15));
}

#[test]
fn a_hung_rank_that_outlives_sigterm_does_not_use_up_the_grace_period() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        while comm.rank() == 1 {
            std::thread::park();
        }
        comm.barrier()
    });
    let mut command = ringfuse(&["run", "-n", "2", "sh", "-c", "trap '' TERM; exec \"$@\"", "sh"]);
    let outcome = finish(command.args(&program).env("RINGFUSE_STALL_TIMEOUT", "1s"));
    assert_eq!(outcome.code, Some(1));
    assert_mentions(outcome.stderr, &["rank 1 hung"]);
}

#[test]
fn a_sender_that_never_calls_close_fails_for_a_lost_tensor() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        if comm.rank() == 1 {
            comm.send(&1, 0, 0)?;
        }
        comm.barrier()
    });
    let outcome = finish(ringfuse(&["run", "-n", "2"]).args(&program));
    assert_eq!(outcome.code, Some(1));
    assert_mentions(
        outcome.stderr,
        &["[1] ringfuse: error: ", "its tensor is lost", "rank 1 (pid"],
    );
}

#[test]
fn bad_command_lines_are_explained() {
    let missing = finish(&mut ringfuse(&["run", "-n", "2", "./no-such-program"]));
    assert_eq!(missing.code, Some(127));
    assert_mentions(missing.stderr, &["cannot start \"./no-such-program\""]);
    assert_mentions(
        finish(&mut ringfuse(&["run", "-n", "0", "true"])).stderr,
        &["0 is not in 1..=65536"],
    );
}

#[test]
fn a_process_that_exits_during_a_transfer_is_named_by_the_others() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        let exits = std::env::var("TEST_EXITING_RANK").unwrap() == comm.rank().to_string();
        for step in 0.. {
            let pending = comm.allreduce_async("x", vec![0.0_f32; 1 << 20], ReduceOp::Sum);
            if exits && step == 2 {
                // With status 0, the launcher does not end the others, so they must notice themselves.
                std::process::exit(0);
            }
            if let Err(error) = pending.wait() {
                println!("seen: {error}");
                break;
            }
        }
        Ok(())
    });
    for (transport, exiting_rank) in [("shm", "0"), ("shm", "2"), ("tcp", "0"), ("tcp", "2")] {
        let outcome = finish(
            ringfuse(&["run", "-n", "4"])
                .args(&program)
                .env("RINGFUSE_TRANSPORT", transport)
                .env("TEST_EXITING_RANK", exiting_rank),
        );
        let seen: Vec<_> = outcome
            .assert_success()
            .stdout
            .lines()
            .filter(|line| line.contains("seen: "))
            .collect();
        assert_eq!(seen.len(), 3);
        seen.iter().for_each(|line| assert_mentions(line, &[&format!("rank {exiting_rank} (")]));
    }
}

#[test]
fn a_busy_rank_counts_as_alive_and_a_stopped_rank_as_unresponsive() {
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

#[test]
fn every_time_may_be_never_or_a_number_of_seconds() {
    for time in ["never", "OFF", "5", "2 min"] {
        let flags = [
            "--grace",
            time,
            "--start-timeout",
            time,
            "--min-ranks",
            "1",
            "--elastic-timeout",
            time,
        ];
        finish(
            ringfuse(&["run", "-n", "1"]).args(flags).args([super::program::RINGFUSE, "doctor"]),
        )
        .assert_success();
    }
}
