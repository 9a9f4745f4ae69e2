//! The everyday Rust values that are buffers.

use ringfuse::ReduceOp::{Min, Sum};
use ringfuse::{Config, ErrorKind, Shaped};
use support::assert_mentions;

use crate::job;

#[test]
fn single_numbers_and_pointer_sized_integers_are_buffers() {
    job(Config::new(), 2, |comm| {
        let (mut count, mut offset) = (usize::MAX / 4, -(comm.rank() as isize));
        comm.allreduce("count", &mut count, Sum)?;
        comm.allreduce("offset", &mut offset, Min)?;
        assert_eq!((count, offset), (usize::MAX / 4 * 2, -1));
        // A single number matches a slice of one, and `usize` matches `u64`.
        let ranks = match comm.rank() {
            0 => comm.allgather("ranks", &0_usize)?.iter().map(|&rank| rank as u64).collect(),
            _ => comm.allgather("ranks", &[1_u64])?.into_inner(),
        };
        assert_eq!(ranks, [0, 1]);
        Ok(())
    });
}

#[test]
fn a_container_of_arrays_has_a_row_for_each_array() {
    job(Config::new(), 2, |comm| {
        let rank = comm.rank();
        let mut points = vec![[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]];
        comm.allreduce("points", &mut points, Sum)?;
        assert_eq!(points, [[2.0, 4.0], [6.0, 8.0], [10.0, 12.0]]);

        let all = comm.allgather("all", &points[..2 * rank])?;
        assert_eq!((all.shape(), all.counts(), all[1]), (&[2, 2][..], &[0, 2][..], [6.0, 8.0]));
        let share = comm.reducescatter("share", &points, Min)?;
        assert_eq!(share[..], points[[0..2, 2..3][rank].clone()]);
        assert!(comm.allgather("none", &points[..0])?.is_empty());

        let error = comm.reducescatter("split", &Shaped::new(&points, [6]), Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_mentions(error, &["would split the buffer's arrays"]);
        Ok(())
    });
}

#[test]
fn a_shaped_buffer_can_be_indexed() {
    job(Config::new(), 2, |comm| {
        let mut sums = Shaped::new(vec![0.0_f64; 6], [3, 2]);
        sums[2 * comm.rank() + 1] += 1.5;
        comm.allreduce("sums", &mut sums, Sum)?;
        assert_eq!((&sums[..4], sums.len()), (&[0.0, 1.5, 0.0, 1.5][..], 6));
        Ok(())
    });
}
