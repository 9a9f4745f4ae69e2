//! Small blocking calls, which run unnegotiated or have their values inline in the requests.

use std::sync::Arc;

use ringfuse::{
    Communicator, Compression, Config, Element, ErrorKind, ReduceOp, ReduceOptions, Result,
    UNNAMED, bf16, f16,
};
use support::assert_mentions;
use support::hosts::Hosts;

use crate::{job, job_on_hosts, on_each_transport};

/// Compares blocking calls with ones that use the data links, as asynchronous calls do that are not alone.
fn compare_bits<T: Element + PartialEq>(comm: &Communicator, convert: fn(f32) -> T) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
    let average = ReduceOptions::new(ReduceOp::Average);
    let options = [
        ReduceOp::Sum.into(),
        ReduceOp::Max.into(),
        average,
        average.prescale(0.3).postscale(1.7),
        average.compression(Compression::Bf16),
    ];
    for (len, options) in [0, 1, 33, 70].into_iter().flat_map(|len| options.map(|it| (len, it))) {
        let mut random =
            |len| (0..len).map(|_| convert(rng.f32() * 10_f32.powi(rng.i32(0..4)))).collect();
        let mut group: Vec<Vec<T>> = vec![random(len), random(3)];
        let company = comm.barrier_async();
        let expected = comm.grouped_allreduce_async("links", group.clone(), options).wait()?;
        company.wait()?;
        let mut output = group[1].clone();
        comm.allreduce_into("small", &group[1], &mut output, options)?;
        comm.grouped_allreduce("small", &mut group, options)?;
        assert!(group == expected && output == expected[1], "{len} elements with {options:?}");
    }
    Ok(())
}

fn compare_all_types_while_ranks_join(comm: Communicator) -> Result<()> {
    for _ in 0..comm.rank() % 2 + 1 {
        compare_bits(&comm, |value| value)?;
        compare_bits(&comm, f16::from_f32)?;
        compare_bits(&comm, bf16::from_f32)?;
        compare_bits(&comm, |value| value as i16)?;
    }
    comm.join().map(drop)
}

#[test]
fn results_have_the_bits_of_negotiated_calls() {
    for ranks in [1, 2, 5] {
        on_each_transport(ranks, compare_all_types_while_ranks_join);
    }
    let Some(hosts) = Hosts::new(3).map(Arc::new) else { return };
    for placement in [vec![0, 1, 2, 0, 1, 2], vec![0, 1, 0, 1, 1, 2, 1], vec![0, 1, 0, 1]] {
        let results =
            job_on_hosts(&hosts, Config::new(), placement, compare_all_types_while_ranks_join);
        results.into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn the_unnegotiated_path_is_taken_and_adds_in_rank_order() {
    job(Config::new(), 3, |comm| {
        let mut was_unnegotiated = false;
        loop {
            let before = comm.stats();
            let mut values = [[1e8_f32, -1e8, 1.0][comm.rank()], f32::from(was_unnegotiated)];
            comm.allreduce("x", &mut values, ReduceOp::Sum)?;
            let step = comm.stats().since(&before);
            assert_eq!((values[0], step.operations(), step.bytes()), (1.0, 1, 8));
            if values[1] > 0.0 {
                return Ok(());
            }
            // On a rank other than the coordinator's, a negotiation always counts as a wait.
            was_unnegotiated =
                comm.rank() > 0 && step.waited_for().iter().all(|wait| wait.is_zero());
        }
    });
}

/// Ranks that have just ended a call together mostly take the unnegotiated path for the next one.
#[test]
fn every_collective_is_right_in_a_tight_loop_whether_its_rows_are_even_or_not() {
    job(Config::new(), 3, |comm| {
        let rank = comm.rank();
        for step in 0..300 {
            let (root, of) =
                (step % 3, |rank: usize| [0, 1, 2].map(|at| (step + 10 * rank + at) as u32));
            let (own, column) = (of(rank), [0, 1, 2].map(|from| of(from)[rank]));
            let rows = |rank: usize| if step % 5 == 0 { rank + 1 } else { 2 };
            let all = Vec::from_iter((0..3).flat_map(|from| of(from).into_iter().take(rows(from))));
            assert_eq!(comm.allgather(UNNAMED, &own[..rows(rank)])?.into_inner(), all);
            let gathered = comm.gather(UNNAMED, &own[..rows(rank)], root)?;
            assert_eq!(gathered.map(|it| it.into_inner()), (rank == root).then_some(all));
            assert_eq!(comm.alltoall(UNNAMED, &own[..], None)?.into_inner(), column);
            let share = comm.reducescatter(UNNAMED, &own[..], ReduceOp::Sum)?;
            assert_eq!(share.into_inner(), [column.iter().sum::<u32>()]);
            let (mut sent, mut largest, mut part) = (own, own, [0]);
            comm.broadcast(UNNAMED, &mut sent, root)?;
            comm.reduce(UNNAMED, &mut largest, ReduceOp::Max, root)?;
            comm.scatter(UNNAMED, &own, &mut part, root)?;
            assert_eq!((sent, part), (of(root), [of(root)[rank]]));
            assert_eq!(largest, if rank == root { of(2) } else { own });
            comm.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn calls_that_differ_are_never_reduced_with_each_other() {
    on_each_transport(2, |comm| {
        let rank = comm.rank();
        for _ in 0..200 {
            let mut values = [7_i32; 2];
            let op = [ReduceOp::Sum, ReduceOp::Max][rank];
            let error = comm.allreduce("x", &mut values, op).unwrap_err();
            assert_eq!((error.kind(), values), (ErrorKind::Mismatch, [7; 2]));
            assert_mentions(error, &["Sum", "Max"]);
        }
        // Two threads of each rank meet the other rank's threads in any order.
        std::thread::scope(|scope| {
            for (name, own) in [("a", 1), ("b", 100)] {
                let comm = &comm;
                scope.spawn(move || {
                    for step in 0..500 {
                        let mut value = own * step;
                        comm.allreduce(name, &mut value, ReduceOp::Sum).unwrap();
                        assert_eq!(value, 2 * own * step);
                    }
                });
            }
        });
        Ok(())
    });
}

#[test]
fn a_blocking_call_never_overtakes_an_open_round_of_its_name() {
    on_each_transport(2, |comm| {
        for step in 0..500 {
            // Rank 0's blocking call is in the second round, and rank 1's first one is in the first.
            let (mut first, mut second) = (step, 1000 + step);
            if comm.rank() == 0 {
                drop(comm.allreduce_async(UNNAMED, [first], ReduceOp::Sum));
            } else {
                comm.allreduce(UNNAMED, &mut first, ReduceOp::Sum)?;
                assert_eq!(first, 2 * step);
            }
            comm.allreduce(UNNAMED, &mut second, ReduceOp::Sum)?;
            assert_eq!(second, 2000 + 2 * step);
        }
        Ok(())
    });
}

#[test]
fn an_unnegotiated_call_counts_for_the_result_of_a_join() {
    job(Config::new(), 2, |comm| {
        for _ in 0..200 {
            if comm.rank() == 0 {
                comm.allreduce("only rank 0", &mut [1], ReduceOp::Sum)?;
            }
            assert_eq!(comm.join()?.last_rank(), 0);
            comm.allreduce("both", &mut [1], ReduceOp::Sum)?;
            // The barrier ends only when rank 0 has joined, so rank 1 is the last to join.
            if comm.rank() == 1 {
                comm.barrier()?;
            }
            assert_eq!(comm.join()?.last_rank(), 1);
        }
        Ok(())
    });
}

#[test]
fn a_loop_of_unnegotiated_calls_notices_a_rank_that_leaves() {
    job(Config::new(), 2, |comm| {
        let call = || comm.allreduce("x", &mut [1], ReduceOp::Sum);
        (0..200).try_for_each(|_| call())?;
        if comm.rank() == 1 {
            comm.close()?;
        }
        let expected = [ErrorKind::PeerExited, ErrorKind::Closed][comm.rank()];
        assert_eq!(call().unwrap_err().kind(), expected);
        Ok(())
    });
}
