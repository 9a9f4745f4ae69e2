//! Ranks with uneven amounts of work.

use ringfuse::{Config, Divisor, ErrorKind, ReduceOp, ReduceOptions, Shaped};
use support::assert_mentions;

use crate::{job, on_each_transport};

#[test]
fn a_joined_rank_adds_no_rows_to_a_gather() {
    on_each_transport(3, |comm| {
        if let rows @ (2 | 3) = [2, 0, 3][comm.rank()] {
            let gathered =
                comm.allgather("x", &Shaped::new(vec![rows as f32; rows * 4], [rows, 4]))?;
            assert_eq!((gathered.shape(), gathered.counts()), (&[5, 4][..], &[2, 0, 3][..]));
            assert_eq!(gathered.as_slice(), [&[2.0; 8][..], &[3.0; 12]].concat());
        }
        comm.join().map(drop)
    });
}

#[test]
fn a_joined_rank_contributes_the_identity() {
    on_each_transport(4, |comm| {
        let active = ReduceOptions::new(ReduceOp::Average).divisor(Divisor::Active);
        let cases = [
            (ReduceOp::Sum.into(), 1.0, 12.0),
            (ReduceOp::Average.into(), 1.0, 3.0),
            (active, 1.0, 4.0),
            (ReduceOp::Min.into(), 1.0, 3.0),
            (ReduceOp::Max.into(), -1.0, -3.0),
            (ReduceOp::Product.into(), 1.0, 60.0),
        ];
        for (options, sign, expected) in cases.into_iter().filter(|_| comm.rank() != 0) {
            let mut value = [sign * (comm.rank() + 2) as f32];
            comm.allreduce("x", &mut value, options)?;
            assert_eq!(value, [expected], "{options:?}");
        }
        comm.join().map(drop)
    });
}

#[test]
fn old_and_new_names_go_on_after_the_coordinator_has_joined() {
    for threshold in [0, 1 << 20] {
        job(Config::new().fusion_threshold(threshold), 3, |comm| {
            for step in 0..if comm.rank() == 0 { 5 } else { 9 } {
                let submit = |name: i64| {
                    comm.allreduce_async(
                        &format!("{name}"),
                        vec![name * step + comm.rank() as i64; 50],
                        ReduceOp::Sum,
                    )
                };
                let pending: Vec<_> = (0..if step < 7 { 20 } else { 21 }).map(submit).collect();
                for (name, pending) in (0..).zip(pending) {
                    assert_eq!(
                        pending.wait()?,
                        [name * step * if step < 5 { 3 } else { 2 } + 3; 50]
                    );
                }
            }
            comm.join().map(drop)
        });
    }
}

#[test]
fn a_rank_that_joins_before_waiting_counts_once_and_is_last() {
    on_each_transport(3, |comm| {
        let all = comm.process_set(0..3)?;
        let joined = if comm.rank() == 1 {
            let pending = all.allreduce_async("x", vec![7], ReduceOp::Sum);
            let joined = all.join_async();
            comm.barrier()?;
            assert_eq!(pending.wait()?, [7]);
            joined.wait()?
        } else {
            comm.barrier()?;
            all.join()?
        };
        assert_eq!(joined.last_rank(), 1);
        Ok(())
    });
}

#[test]
fn all_learn_which_rank_joined_last_in_every_epoch() {
    on_each_transport(3, |comm| {
        // The barriers of the whole job put the joins of the set in order.
        let all = comm.process_set(0..3)?;
        for order in [[2, 0, 1], [2, 0, 1], [1, 2, 0]] {
            let mut joined = None;
            for rank in order {
                joined = joined.or_else(|| (rank == comm.rank()).then(|| all.join_async()));
                comm.barrier()?;
            }
            assert_eq!(joined.unwrap().wait()?.last_rank(), order[2]);
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_exits_without_joining_is_named() {
    for quitter in 0..3 {
        on_each_transport(3, move |comm| {
            if comm.rank() == quitter {
                return Ok(());
            }
            let rest = comm.process_set((0..3).filter(|&rank| rank != quitter))?;
            let errors = [
                comm.allreduce("loss", &mut [1.0_f32], ReduceOp::Sum).unwrap_err(),
                comm.join().unwrap_err(),
            ];
            assert_mentions(&errors[0], &["allreduce \"loss\" cannot finish"]);
            for error in errors {
                assert_eq!(error.kind(), ErrorKind::PeerExited);
                assert_mentions(error, &[&format!("rank {quitter} ("), "has exited", "join()"]);
            }
            assert_eq!(rest.allgather("still works", &[1_u8])?.as_slice(), [1, 1]);
            Ok(())
        });
    }
}

#[test]
fn what_needs_a_joined_rank_fails_and_names_it() {
    on_each_transport(3, |comm| {
        if comm.rank() != 1 {
            let errors = [
                comm.broadcast("w", &mut [0_u8], 1).unwrap_err(),
                comm.alltoall("t", &[1, 2, 3], None).unwrap_err(),
                comm.process_set(0..3).unwrap_err(),
            ];
            for error in errors {
                assert_eq!(error.kind(), ErrorKind::Joined);
                assert_mentions(error, &["rank 1", "has joined"]);
            }
            comm.barrier()?;
        }
        comm.join().map(drop)
    });
}

#[test]
fn submitting_while_joined_is_a_local_error() {
    on_each_transport(2, |comm| {
        let outer = comm.process_set(0..2)?;
        let inner = outer.process_set(0..2)?;
        let joined = (comm.rank() == 0).then(|| outer.join_async());
        if joined.is_some() {
            for set in [&outer, &inner] {
                assert_eq!(
                    set.allreduce("x", &mut [1], ReduceOp::Sum).unwrap_err().kind(),
                    ErrorKind::Joined
                );
                assert_eq!(set.join().unwrap_err().kind(), ErrorKind::Joined);
            }
        }
        comm.barrier()?;
        joined.unwrap_or_else(|| outer.join_async()).wait()?;
        assert_eq!(inner.allgather("x", &[comm.rank() as u8])?.as_slice(), [0, 1]);
        Ok(())
    });
}

#[test]
fn the_last_rank_has_missed_none_of_the_operations_in_flight() {
    job(Config::new(), 3, |comm| {
        let side = comm.process_set(0..3)?;
        let set = comm.process_set(0..3)?;
        let names = [&["a", "b", "c", "d"][..], &["d"], &[]][comm.rank()];
        let submit = |name: &&str| set.allreduce_async(name, vec![1], ReduceOp::Sum);
        let _pending: Vec<_> = names.iter().map(submit).collect();
        let mut joined = None;
        for turn in 0..3 {
            joined = joined.or_else(|| (turn == comm.rank()).then(|| set.join_async()));
            side.barrier()?;
        }
        assert_eq!(joined.unwrap().wait()?.last_rank(), 0);
        Ok(())
    });
}
