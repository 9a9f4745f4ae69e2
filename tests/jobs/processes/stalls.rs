//! Stall reports, and the processor time that ranks use while they wait.

use std::time::Duration;

use ringfuse::ReduceOp;
use support::assert_mentions;

use super::program::{Running, finish, rank_program, ringfuse};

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
        let report = outcome.stderr.lines().skip_while(|line| !line.starts_with(start));
        let report: Vec<_> = report.filter(|line| line[..3] == start[..3]).collect();
        assert_mentions(
            report.first().unwrap_or(&&outcome.stderr[..]),
            &[start, "for rank 2 (", "to submit allreduce \"x\"."],
        );
        let parting = "parted after barrier: ranks 0-1 went on to allreduce \"x\"; rank 2 has submitted nothing since.";
        assert_mentions(report[1], &[parting]);
    }
    assert!(!outcome.stderr.contains("join()") && !outcome.stderr.contains("name"), "{outcome:?}");
    let last = "ringfuse: rank 2 hung, and the other ranks waited until the stall timeout";
    assert_eq!((outcome.code, outcome.stderr.lines().last()), (Some(1), Some(last)));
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
    job.expect("warning: every rank is waiting for another");
    let sequences = [
        r#"rank 0 went on to allreduce "a""#,
        r#"rank 1 went on to allreduce "b""#,
        "rank 2 went on to join",
    ];
    assert_mentions(job.expect("The ranks parted"), &sequences);
    job.expect("All ranks must give a tensor the same name.");
}

#[test]
fn idle_and_waiting_ranks_use_under_a_hundredth_of_a_core() {
    let program = rank_program(|| {
        const PERIOD: Duration = Duration::from_secs(4);
        let used = || {
            Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime))
                .unwrap()
        };
        let comm = ringfuse::init()?;
        for is_idle in [true, false] {
            comm.barrier()?;
            let before = used();
            if is_idle || comm.rank() == 3 {
                std::thread::sleep(PERIOD);
            }
            comm.barrier()?;
            let share = (used() - before).as_secs_f64() / PERIOD.as_secs_f64();
            println!("{:.3}% of a core", 100.0 * share);
            assert!(share < 0.01, "{share}");
        }
        Ok(())
    });
    let outcome = finish(ringfuse(&["run", "-n", "4"]).args(&program));
    println!("{}", outcome.assert_success().stdout);
    assert_eq!(outcome.stderr, "");
}

#[test]
fn a_rank_that_polls_a_receive_from_the_hung_rank_is_not_blamed() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        let _receive = (comm.rank() == 1).then(|| comm.receive_async([0_u8], Some(2), 0));
        while comm.rank() > 0 {
            std::thread::park();
        }
        comm.barrier()
    });
    let outcome =
        finish(ringfuse(&["run", "-n", "3"]).args(&program).env("RINGFUSE_STALL_TIMEOUT", "2s"));
    assert_mentions(outcome.stderr, &["ringfuse: rank 2 hung"]);
}

#[test]
fn a_report_does_not_call_a_finished_send_a_receive() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        comm.barrier()?;
        match comm.rank() {
            0 => comm.send(&[1_u8], 1, 7)?,
            1 => drop(comm.receive(&mut [0_u8], Some(0), 7)?),
            _ => {}
        }
        comm.allreduce(&comm.rank().to_string(), &mut [1], ReduceOp::Sum)
    });
    let mut job = Running::start(ringfuse(&["run", "-n", "3"]).args(&program));
    let parting = job.expect("The ranks parted");
    assert_mentions(parting, &["rank 0 went on to transfer from rank 0 to rank 1 with tag 7"]);
}
