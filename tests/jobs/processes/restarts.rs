//! `ringfuse run --max-restarts` for a job that is not elastic, which starts again as a whole.

use std::collections::BTreeSet;

use rustix::process::{Signal, getpid, kill_process};
use support::assert_mentions;

use super::program::{
    Outcome, Running, assert_summed, finish, last_word_as_pid, rank_program, ringfuse, summing_rank,
};

const RESTART: &str = "all ranks start again";

fn shell(options: &str, script: &str) -> Outcome {
    finish(ringfuse(&["run"]).args(options.split(' ')).args(["sh", "-c", script]))
}

#[test]
fn all_ranks_start_again_also_if_the_flags_are_those_of_an_elastic_job() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        if comm.rank() == 1 && std::env::var("TORCHELASTIC_RESTART_COUNT").unwrap() == "0" {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        comm.barrier()?;
        summing_rank()
    });
    for options in ["--max-restarts 1", "--max-restarts 1 --min-ranks 2"] {
        let outcome = finish(ringfuse(&["run", "-n", "3"]).args(options.split(' ')).args(&program));
        assert_summed(&outcome, 3);
        assert_mentions(&outcome.stderr, &["ringfuse: rank 1 (pid ", RESTART, "restart 1 of 1"]);
        assert!(!outcome.stderr.contains("it starts again"), "{outcome:?}");
    }
}

#[test]
fn each_attempt_has_its_number_and_a_name_of_its_own_and_the_last_gives_the_status() {
    let script = "echo $TORCHELASTIC_RESTART_COUNT of $TORCHELASTIC_MAX_RESTARTS; \
                  echo $RINGFUSE_JOB >&2; exit 1$TORCHELASTIC_RESTART_COUNT";
    let outcome = shell("-n 1 --max-restarts 2", script);
    assert_eq!(outcome.code, Some(12));
    let lines: BTreeSet<_> = outcome.stdout.lines().collect();
    assert_eq!(lines, ["[0] 0 of 2", "[0] 1 of 2", "[0] 2 of 2"].into());
    let names: BTreeSet<_> = outcome.stderr.lines().filter(|it| it.starts_with("[0]")).collect();
    assert_eq!(names.len(), 3, "{outcome:?}");
}

#[test]
fn no_process_of_an_attempt_lives_to_see_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "cd {}; [ -e orphan ] && exec test ! -e /proc/$(cat orphan); \
         setsid sleep 1000 & echo $! >orphan; exit 1",
        folder.path().display()
    );
    shell("-n 1 --max-restarts 1", &script).assert_success();
}

#[test]
fn a_program_that_cannot_be_started_is_not_tried_again() {
    let outcome = finish(&mut ringfuse(&["run", "-n", "2", "--max-restarts", "1", "./absent"]));
    assert_eq!(outcome.code, Some(127));
    assert!(!outcome.stderr.contains(RESTART), "{outcome:?}");
}

#[test]
fn a_signal_causes_no_restart_even_if_it_comes_after_a_failure() {
    let start = |script| {
        Running::start(&mut ringfuse(&[
            "run",
            "-n",
            "2",
            "--max-restarts",
            "1",
            "sh",
            "-c",
            script,
        ]))
    };
    for signal in [Signal::INT, Signal::TERM] {
        let mut job = start("echo ready; exec sleep 1000");
        job.expect("ready");
        job.signal(signal);
        assert_eq!(job.finish(), Some(128 + signal.as_raw()));
        assert!(!job.output().contains(RESTART), "{}", job.output());
    }
    let mut job = start("trap '' TERM; trap 'exit 7' USR1; echo ready $$; sleep 1000 & wait");
    let [_, line] = [(); 2].map(|()| job.expect("ready"));
    kill_process(last_word_as_pid(&line), Signal::USR1).unwrap();
    job.expect("failed with exit status: 7");
    job.signal(Signal::INT);
    assert_eq!(job.finish(), Some(7));
    assert!(!job.output().contains(RESTART), "{}", job.output());
}
