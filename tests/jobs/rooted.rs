//! Reduce, gather, scatter and the bitwise reductions, in what the random programs do not cover.

use ringfuse::{Config, ErrorKind, ReduceOp, ReduceOptions, Result, Shaped};
use support::assert_mentions;

use crate::{job, on_each_transport};

#[test]
fn a_large_reduce_reaches_each_root_and_changes_no_other_rank() {
    on_each_transport(4, |comm| {
        let own: Vec<u32> = (0..700_000).map(|index| index + comm.rank() as u32).collect();
        for root in 0..4 {
            let mut values = own.clone();
            comm.reduce("x", &mut values, ReduceOp::Sum, root)?;
            match comm.rank() == root {
                true => assert!(values.into_iter().eq((0..700_000).map(|index| 4 * index + 6))),
                false => assert!(values == own),
            }
        }
        Ok(())
    });
}

#[test]
fn only_the_roots_output_of_a_gather_is_written_and_must_have_room() {
    on_each_transport(3, |comm| {
        let (input, is_root) = (vec![comm.rank(); comm.rank()], comm.rank() == 1);
        let ((_, output), counts) = comm.gather_into_async("x", input.clone(), [9; 4], 1).wait()?;
        assert_eq!(output, if is_root { [1, 2, 2, 9] } else { [9; 4] });
        assert_eq!(counts, is_root.then(|| vec![0, 1, 2]));
        comm.gather_into("x", &input, &mut vec![0; if is_root { 3 } else { 0 }], 1)?;
        let error = comm.gather_into("x", &input, &mut [0; 2], 1).unwrap_err();
        assert_mentions(error, &["rank 1 would receive 3 rows, but its output has room for 2"]);
        Ok(())
    });
}

#[test]
fn bad_arguments_and_disagreements_fail_one_operation_on_all_ranks() {
    job(Config::new(), 2, |comm| {
        let (rank, sum) = (comm.rank(), ReduceOp::Sum);
        let refused = |result: Result<()>, text| {
            assert_eq!(result.as_ref().unwrap_err().kind(), ErrorKind::InvalidArgument);
            assert_mentions(result.unwrap_err(), &[text]);
        };
        refused(
            comm.allreduce("x", &mut 1_f32, ReduceOp::BitOr),
            "BitOr needs integers, but the tensor is f32",
        );
        let scaled = ReduceOptions::new(ReduceOp::BitXor).postscale(2.0);
        refused(comm.reduce("x", &mut 1, scaled, 0), "BitXor takes no prescale or postscale");
        refused(comm.reduce("x", &mut 1_f32, ReduceOp::Adasum, 0), "only for an allreduce");
        refused(comm.reduce("x", &mut 1, sum, 2), "root 2 is out of range");
        refused(comm.gather("x", &1, 2 * rank).map(drop), "root 2 is out of range");
        refused(
            comm.scatter("x", &[1; 5], &mut [0; 2], 1),
            "2 ranks get 2 elements each, but the root's input has 5",
        );

        let error = comm.reduce("x", &mut 1, sum, rank).unwrap_err();
        assert_mentions(error, &["rank 0 gave root 0 but rank 1 gave root 1"]);
        let mut part = Shaped::new([0; 2], [[1, 2], [2, 1]][rank]);
        let error = comm.scatter("x", &[1; 4], &mut part, 0).unwrap_err();
        assert_mentions(error, &["rank 0 sent i32[1, 2] but rank 1 sent i32[2, 1]"]);
        assert_eq!(part.into_inner(), [0; 2]);
        comm.barrier()
    });
}
