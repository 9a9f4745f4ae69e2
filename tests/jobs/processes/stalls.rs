//! What waiting ranks print, and what their waiting costs.

use std::time::Duration;

use ringfuse::ReduceOp;

use super::program::{Running, finish, rank_program, ringfuse};
use crate::support::assert_mentions;

#[test]
fn a_rank_that_never_submits_is_named_in_a_warning_and_then_in_an_error() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        comm.barrier()?;
        if comm.rank() == 2 {
            loop {
                std::thread::park();
            }
        }
        comm.allreduce("x", &mut [1], ReduceOp::Sum)
    });
    let settings = [("RINGFUSE_STALL_WARNING", "1500ms"), ("RINGFUSE_STALL_TIMEOUT", "3s")];
    let outcome = finish(ringfuse(&["run", "-n", "3"]).args(&program).envs(settings));
    for start in ["[0] ringfuse: warning: ranks 0-1", "[0] error: ", "[1] error: "] {
        let line = outcome.stderr.lines().find(|line| line.starts_with(start));
        let story = "rank 2 did barrier and then submitted nothing";
        assert_mentions(
            line.unwrap_or(&outcome.stderr),
            &[start, "for rank 2 (", "to submit allreduce \"x\"", story],
        );
    }
}

#[test]
fn ranks_that_wait_for_each_other_are_reported_long_before_the_warning_time() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        match comm.rank() {
            2 => comm.join().map(drop),
            rank => comm.allreduce(["a", "b"][rank], &mut [1], ReduceOp::Sum),
        }
    });
    let mut command = ringfuse(&["run", "-n", "3"]);
    let mut job = Running::start(command.args(&program).env("RINGFUSE_STALL_WARNING", "1h"));
    let warning = job.expect("warning: every rank is waiting for another");
    let stories = [
        r#"rank 0 did nothing and then submitted allreduce "a""#,
        r#"rank 1 did nothing and then submitted allreduce "b""#,
    ];
    assert_mentions(&warning, &stories);
    println!("{warning}");
}

#[test]
fn idle_and_waiting_ranks_use_under_a_hundredth_of_a_core() {
    let program = rank_program(|| {
        const SPELL: Duration = Duration::from_secs(4);
        let used = || {
            Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime))
                .unwrap()
        };
        let comm = ringfuse::init()?;
        for is_idle in [true, false] {
            comm.barrier()?;
            let before = used();
            if is_idle || comm.rank() == 3 {
                std::thread::sleep(SPELL);
            }
            comm.barrier()?;
            let share = (used() - before).as_secs_f64() / SPELL.as_secs_f64();
            println!("{:.3}% of a core", 100.0 * share);
            assert!(share < 0.01, "{share}");
        }
        Ok(())
    });
    let outcome = finish(ringfuse(&["run", "-n", "4"]).args(&program));
    println!("{}", outcome.assert_success().stdout);
    assert_eq!(outcome.stderr, "");
}
