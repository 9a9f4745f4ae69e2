//! Communicators of some of the ranks.

use ringfuse::{Config, ErrorKind, ReduceOp};
use support::assert_mentions;

use crate::{job, on_each_transport};

#[test]
fn overlapping_sets_may_be_used_in_opposite_orders() {
    on_each_transport(4, |comm| {
        let rank = comm.rank();
        let members = [[0, 1, 2], [1, 2, 3]].into_iter().filter(|members| members.contains(&rank));
        let mut sets = members
            .map(|members| Ok((comm.process_set(members)?, members)))
            .collect::<ringfuse::Result<Vec<_>>>()?;
        if rank == 2 {
            sets.reverse();
        }
        let pending: Vec<_> = sets
            .iter()
            .map(|(set, _)| set.allreduce_async("x", vec![rank as u64; 100_000], ReduceOp::Sum))
            .collect();
        for (pending, (_, members)) in pending.into_iter().zip(&sets) {
            assert_eq!(pending.wait()?, [members.iter().sum::<usize>() as u64; 100_000]);
        }
        Ok(())
    });
}

#[test]
fn ranks_and_roots_are_relative_to_the_set() {
    on_each_transport(5, |comm| {
        if [1, 3, 4].contains(&comm.rank()) {
            let set = comm.process_set([4, 1, 3])?;
            assert_eq!((set.size(), [1, 3, 4][set.rank()]), (3, comm.rank()));
            assert_eq!((set.local_size(), set.local_rank()), (3, set.rank()));
            assert_eq!(set.broadcast_async("x", [comm.rank() as u8], 1).wait()?, [3]);
            if set.rank() != 1 {
                assert_eq!(
                    set.process_set([0, 2])?.allgather("x", &[comm.rank() as u8])?.as_slice(),
                    [1, 4]
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_join_counts_for_the_sets_made_from_its_communicator() {
    on_each_transport(4, |comm| {
        let set = (comm.rank() > 0).then(|| comm.process_set(1..4)).transpose()?;
        if let Some(set) = set.as_ref().filter(|set| set.rank() > 0) {
            for _ in 0..set.rank() {
                set.allreduce("x", &mut [1], ReduceOp::Sum)?;
            }
            assert_eq!(set.join()?.last_rank(), 2);
            assert_eq!(set.allgather("x", &[1])?.counts(), [0, 1, 1]);
        }
        comm.join().map(drop)
    });
}

#[test]
fn a_set_that_one_member_drops_fails_only_that_set() {
    on_each_transport(2, |comm| {
        let sets = [comm.process_set_async(0..2), comm.process_set_async(0..2)];
        let [waited, detached] = sets;
        let waited = waited.wait()?;
        if comm.rank() == 0 {
            for set in [waited, detached.wait()?] {
                let error = set.barrier().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::PeerExited);
                assert_mentions(error, &["rank 1", "closed this process set"]);
            }
        } else {
            drop((waited, detached));
        }
        comm.barrier()
    });
}

#[test]
fn bad_members_are_refused() {
    job(Config::new(), 2, |comm| {
        let other = 1 - comm.rank();
        let cases = [
            (vec![0, 1, 2], "rank 2 is out of range"),
            (vec![0, 1, 1], "rank 1 is listed twice"),
            (vec![other], "is not in it"),
            (vec![], "is not in it"),
        ];
        for (members, expected) in cases {
            assert_mentions(comm.process_set(members).unwrap_err(), &[expected]);
        }
        comm.barrier()
    });
}

/// If each drop took time in proportion to the other sets, the coordinator would miss its heartbeats.
#[test]
fn tens_of_thousands_of_sets_can_be_dropped_at_once() {
    job(Config::new().peer_timeout(std::time::Duration::from_secs(5)), 3, |comm| {
        let pending: Vec<_> = (0..40_000).map(|_| comm.process_set_async(0..3)).collect();
        drop(
            pending
                .into_iter()
                .map(|pending| pending.wait())
                .collect::<ringfuse::Result<Vec<_>>>()?,
        );
        comm.barrier()
    });
}
