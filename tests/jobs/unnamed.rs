//! Calls without a name, which match by their order.

use ringfuse::ReduceOp::Sum;
use ringfuse::{Config, ErrorKind, Shaped, UNNAMED};
use support::assert_mentions;

use crate::{job, on_each_transport};

#[test]
fn many_calls_of_any_kind_in_flight_match_in_order_around_named_ones() {
    on_each_transport(3, |comm| {
        let (rank, mut checks) = (comm.rank(), Vec::<Box<dyn FnOnce()>>::new());
        for step in 0..300 {
            // Each rank puts the named call at another place among the unnamed ones.
            if step == 100 * rank {
                let named = comm.allreduce_async("named", 7, Sum);
                checks.push(Box::new(|| assert_eq!(named.wait(), Ok(21))));
            }
            if step % 3 == 0 {
                let ids = comm.allgather_async(UNNAMED, step + rank);
                checks.push(Box::new(move || {
                    assert_eq!(ids.wait().unwrap()[..], [step, step + 1, step + 2])
                }));
            } else {
                let sums = comm.allreduce_async(UNNAMED, vec![step; step % 7], Sum);
                checks
                    .push(Box::new(move || assert_eq!(sums.wait(), Ok(vec![3 * step; step % 7]))));
            }
        }
        fastrand::Rng::with_seed(rank as u64).shuffle(&mut checks);
        checks.into_iter().for_each(|check| check());
        Ok(())
    });
}

#[test]
fn a_call_that_fails_keeps_its_place_in_the_order() {
    job(Config::new(), 2, |comm| {
        let is_first = comm.rank() == 0;
        let shape = if is_first { [2] } else { [1] };
        let refused = comm.allreduce(UNNAMED, &mut Shaped::new([1], shape), Sum).unwrap_err();
        assert_mentions(refused, &["unnamed allreduce: shape [2] has 2 elements"]);

        if is_first {
            comm.refuse(UNNAMED, "out of memory")?;
        } else {
            let error = comm.allreduce(UNNAMED, &mut 1, Sum).unwrap_err();
            assert_eq!(error.to_string(), "unnamed call: out of memory (on rank 0)");
        }

        let mismatch = match is_first {
            true => comm.allreduce(UNNAMED, &mut 1, Sum),
            false => comm.broadcast(UNNAMED, &mut 1, 0),
        };
        assert_eq!(mismatch.as_ref().unwrap_err().kind(), ErrorKind::Mismatch);
        assert_mentions(
            mismatch.unwrap_err(),
            &["rank 0 called allreduce but rank 1 called broadcast"],
        );

        assert_eq!(comm.allreduce_async(UNNAMED, 100, Sum).wait()?, 200);
        Ok(())
    });
}

#[test]
fn the_order_is_the_same_on_all_ranks_again_after_a_join_also_in_process_sets() {
    on_each_transport(3, |comm| {
        let set = comm.process_set(0..3)?;
        for epoch in 0..3 {
            let steps = |rank: usize| (rank + epoch) % 3;
            for step in 0..steps(comm.rank()) {
                let active = (0..3).filter(|&rank| steps(rank) > step).count();
                let value = 10 * epoch + step + 1;
                let sums = [&comm, &set].map(|comm| comm.allreduce_async(UNNAMED, value, Sum));
                assert_eq!(sums.map(|sum| sum.wait().unwrap()), [active * value; 2]);
            }
            comm.join()?;
        }
        Ok(())
    });
}

#[test]
fn each_communicator_has_an_order_of_its_own() {
    job(Config::new(), 2, |comm| {
        let set = comm.process_set([0, 1])?;
        let mut calls = [(&comm, 1), (&set, 100)];
        calls.rotate_left(comm.rank());
        let pending = calls.map(|(comm, value)| (comm.allreduce_async(UNNAMED, value, Sum), value));
        pending.into_iter().for_each(|(sum, value)| assert_eq!(sum.wait(), Ok(2 * value)));
        Ok(())
    });
}
