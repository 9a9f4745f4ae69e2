//! Steps that repeat, and so are negotiated by a plan. The simulation in `crates/proto` has the races.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use ringfuse::{Communicator, Config, ErrorKind, Pending, ReduceOp, Result};
use support::hosts::Hosts;
use support::{assert_mentions, within_deadline};

use crate::handles::block_on;
use crate::{TRANSPORTS, job, job_on_hosts, on_each_transport};

const TENSORS: usize = 40;

fn start(comm: &Communicator, index: usize) -> Pending<Vec<u32>> {
    comm.allreduce_async(&index.to_string(), vec![index as u32; 100], ReduceOp::Sum)
}

/// Submits the tensors in this order, and checks that `ranks` have contributed to each.
fn step(comm: &Communicator, order: impl Iterator<Item = usize>, ranks: usize) -> Result<()> {
    let calls = Vec::from_iter(order.map(|index| (index, start(comm, index))));
    for (index, call) in calls {
        assert_eq!(call.wait()?, [(index * ranks) as u32; 100]);
    }
    Ok(())
}

/// Repeats `step` until all ranks have made one wholly by a plan. Returns the batches of that step.
pub fn learn(comm: &Communicator, mut step: impl FnMut() -> Result<()>) -> Result<u64> {
    loop {
        let before = comm.stats();
        step()?;
        let step = comm.stats().since(&before);
        let mut is_planned = u8::from(step.planned() == step.operations());
        comm.allreduce("is planned", &mut is_planned, ReduceOp::Min)?;
        if is_planned == 1 {
            return Ok(step.batches());
        }
    }
}

fn learn_usual_step(comm: &Communicator) -> Result<u64> {
    learn(comm, || step(comm, 0..TENSORS, comm.size()))
}

#[test]
fn a_small_step_becomes_one_batch_and_a_changed_step_gets_a_new_plan() {
    on_each_transport(3, |comm| {
        assert_eq!(learn_usual_step(&comm)?, 1);
        for tensors in [TENSORS - 3, TENSORS + 3] {
            learn(&comm, || step(&comm, (0..tensors).rev(), 3))?;
        }
        assert_eq!(learn(&comm, || step(&comm, (0..TENSORS).step_by(2), 3))?, 1);
        Ok(())
    });
}

#[test]
fn a_rank_may_leave_the_plan_at_any_call() {
    on_each_transport(2, |comm| {
        for place in [0, 1, TENSORS / 2, TENSORS - 2] {
            learn_usual_step(&comm)?;
            let mut order = Vec::from_iter(0..TENSORS);
            if comm.rank() == place % 2 {
                order.swap(place, place + 1);
            }
            step(&comm, order.into_iter(), 2)?;
        }
        Ok(())
    });
}

#[test]
fn a_mismatch_in_a_planned_step_fails_only_its_own_operation() {
    on_each_transport(2, |comm| {
        learn_usual_step(&comm)?;
        let call = |index| match (comm.rank(), index) {
            (1, 7) => comm.allreduce_async("7", vec![7; 99], ReduceOp::Sum),
            _ => start(&comm, index),
        };
        for (index, call) in Vec::from_iter((0..TENSORS).map(call)).into_iter().enumerate() {
            match call.wait() {
                Ok(sums) => assert!(index != 7 && sums == [2 * index as u32; 100]),
                Err(error) => {
                    assert_eq!((index, error.kind()), (7, ErrorKind::Mismatch));
                    assert_mentions(error, &["\"7\"", "u32[100]", "u32[99]"]);
                }
            }
        }
        Ok(())
    });
}

#[test]
fn planned_steps_are_right_while_a_rank_has_joined_and_the_plan_outlasts_the_join() {
    on_each_transport(3, |comm| {
        learn_usual_step(&comm)?;
        (0..comm.rank()).try_for_each(|done| step(&comm, 0..TENSORS, 2 - done))?;
        assert_eq!(comm.join()?.last_rank(), 2);
        let before = comm.stats();
        step(&comm, 0..TENSORS, 3)?;
        assert_eq!(comm.stats().since(&before).planned(), TENSORS as u64);
        Ok(())
    });
}

#[test]
fn a_held_call_ends_however_its_rank_waits() {
    type Ask = fn(&Communicator, Pending<Vec<u32>>) -> Result<Vec<u32>>;
    let ways: [Ask; 4] = [
        |_, call| call.wait(),
        |_, call| block_on(call),
        |_, call| {
            while !call.is_done() {}
            call.wait()
        },
        |comm, call| comm.barrier().and_then(|()| call.wait()),
    ];
    job(Config::new(), 2, move |comm| {
        for wait in ways {
            learn_usual_step(&comm)?;
            assert_eq!(wait(&comm, start(&comm, 0))?, [0; 100]);
        }
        Ok(())
    });
}

#[test]
fn a_held_call_reaches_the_other_ranks_while_its_own_waits_outside_ringfuse() {
    let has_ended = Barrier::new(2);
    job(Config::new(), 2, move |comm| {
        learn_usual_step(&comm)?;
        let call = start(&comm, 0);
        if comm.rank() == 0 {
            has_ended.wait();
        }
        call.wait()?;
        if comm.rank() == 1 {
            has_ended.wait();
        }
        Ok(())
    });
}

#[test]
fn a_stall_of_a_planned_step_names_its_tensors() {
    let has_failed = Barrier::new(2);
    let body = move |comm: Communicator| {
        learn_usual_step(&comm)?;
        let result = if comm.rank() == 0 { step(&comm, 0..TENSORS, 2) } else { Ok(()) };
        has_failed.wait();
        result
    };
    let config = Config::new().stall_timeout(Duration::from_secs(2));
    let error = within_deadline(move || config.launch(2, body)).unwrap_err();
    assert_mentions(error, &["for rank 1", "40 operations: allreduce \"0\""]);
}

#[test]
fn a_held_call_fails_if_another_rank_has_left() {
    job(Config::new(), 2, |comm| {
        learn_usual_step(&comm)?;
        if comm.rank() == 1 {
            return comm.close();
        }
        assert_eq!(start(&comm, 0).wait().unwrap_err().kind(), ErrorKind::PeerExited);
        Ok(())
    });
}

/// The sums of a step of tensors from 4 bytes to 1 MiB, whose values round differently in each order.
fn rounded_sums(comm: &Communicator) -> Result<Vec<Vec<f32>>> {
    let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
    let start = |power: u32| {
        let values = (0..1 << power).map(|_| rng.f32() * 10_f32.powi(rng.i32(0..6)));
        comm.allreduce_async(&power.to_string(), Vec::from_iter(values), ReduceOp::Average)
    };
    Vec::from_iter((0..=18).step_by(2).map(start)).into_iter().map(Pending::wait).collect()
}

#[test]
fn a_planned_step_has_the_bits_of_a_step_with_plans_turned_off() {
    let planned = |comm: Communicator| {
        let first = rounded_sums(&comm)?;
        learn(&comm, || rounded_sums(&comm).map(|sums| assert!(sums == first)))?;
        Ok(first)
    };
    let unplanned = |comm: Communicator| {
        (0..10).try_for_each(|_| rounded_sums(&comm).map(drop))?;
        assert_eq!(comm.stats().planned(), 0);
        rounded_sums(&comm)
    };
    for transport in TRANSPORTS {
        let config = Config::new().transport(transport);
        assert!(job(config.clone(), 3, planned) == job(config.plans(false), 3, unplanned));
    }
    let Some(hosts) = Hosts::new(3).map(Arc::new) else { return };
    let placement = vec![0, 1, 2, 0, 1];
    let planned = job_on_hosts(&hosts, Config::new(), placement.clone(), planned);
    let unplanned = job_on_hosts(&hosts, Config::new().plans(false), placement, unplanned);
    for (planned, unplanned) in planned.into_iter().zip(unplanned) {
        assert!(planned.unwrap() == unplanned.unwrap());
    }
}
