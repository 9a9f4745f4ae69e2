//! Output that cannot be written, or that nobody reads. Neither may stop an engine or the launcher.

use std::process::Command;
use std::time::Duration;

use ringfuse::ReduceOp;
use rustix::process::Signal;
use support::assert_mentions;

use super::program::{Outcome, RINGFUSE, Running, block_stderr, finish, rank_program, ringfuse};

/// Runs a shell script in a new folder. `$0` is the `ringfuse` command.
fn shell(script: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    finish(Command::new("bash").args(["-c", script, RINGFUSE]).current_dir(&folder))
}

#[test]
fn a_stall_warning_into_a_full_pipe_does_not_stop_the_heartbeats() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        let _blocked = (comm.rank() == 0).then(block_stderr);
        std::thread::sleep(Duration::from_secs(4 * comm.rank() as u64));
        comm.allreduce("x", &mut [1], ReduceOp::Sum)?;
        comm.close()
    });
    let settings = [("RINGFUSE_STALL_WARNING", "200ms"), ("RINGFUSE_PEER_TIMEOUT", "2s")];
    finish(ringfuse(&["run", "-n", "2"]).args(&program).envs(settings)).assert_success();
}

#[test]
fn output_that_is_lost_is_named_and_fails_the_command_but_not_the_ranks() {
    for redirection in [
        "sh -c '$RANK_SCRIPT' > /dev/full",
        "--output-folder full sh -c '$RANK_SCRIPT' > /dev/null",
    ] {
        let rank = "for i in 1 2 3; do echo result; sleep 0.1; done; echo survived >&2";
        let command = redirection.replace("$RANK_SCRIPT", rank);
        let outcome = shell(&format!(
            "mkdir -p full/rank.0; ln -s /dev/full full/rank.0/stdout; $0 run -n 1 {command}"
        ));
        assert_eq!(outcome.code, Some(1), "{outcome:?}");
        assert_mentions(
            &outcome.stderr,
            &["survived", "some output is lost: cannot write", "No space left"],
        );
    }
    assert_eq!(shell("$0 run -n 1 sh -c 'echo result >&2' 2> /dev/full").code, Some(1));
    assert_eq!(shell("set -o pipefail; $0 run -n 1 yes | head -n 1").code, Some(141));
}

#[test]
fn output_that_could_not_be_written_for_a_moment_is_written_later() {
    // A limit on the size of files stands for a full disk. The rank frees the space when it is told of it.
    let outcome = shell(
        r#"trap '' XFSZ; head -c 1024 /dev/zero > out; ulimit -f 1
        $0 run -n 1 sh -c 'echo first; until grep -q kept errors; do sleep 0.05; done; : > out; echo second' >> out 2> errors
        status=$?; cat out errors; exit $status"#,
    );
    assert_mentions(
        &outcome.assert_success().stdout,
        &["[0] first\n[0] second\n", "File too large"],
    );
}

#[test]
fn sigterm_ends_a_launcher_whose_output_nobody_reads() {
    // In the second job the rank has failed by itself, and the launcher has a line of its own to print.
    for script in
        ["yes & sleep 0.3; echo ready >&3; wait", "yes & sleep 0.3; echo ready >&3; exit 3"]
    {
        let folder = tempfile::tempdir().unwrap();
        let line = r#"mkfifo pipe; exec $0 run -n 1 sh -c "$1" 3>&1 1<>pipe 2>&1"#;
        let mut job = Running::start(
            Command::new("bash").args(["-c", line, RINGFUSE, script]).current_dir(&folder),
        );
        job.expect("ready");
        job.signal(Signal::TERM);
        assert!(matches!(job.finish(), Some(3 | 143)), "{}", job.output());
    }
}

#[test]
fn a_launcher_that_cannot_make_a_thread_says_so() {
    let outcome = finish(
        ringfuse(&["run", "-n", "1", "true"]).env("RUST_MIN_STACK", (1_u64 << 60).to_string()),
    );
    assert_eq!(outcome.code, Some(1), "{outcome:?}");
    assert_mentions(outcome.stderr, &["ringfuse: cannot start a thread"]);
}
