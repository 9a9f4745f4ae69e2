//! Each error names its cause, reaches every rank, and leaves the communicator usable.

use ringfuse::{Communicator, Config, ErrorKind, ReduceOp, ReduceOptions, Result, Shaped, bf16};
use support::assert_mentions;

use crate::job;

type Call = fn(&Communicator) -> Result<()>;

/// Rank 0 makes the `first` call and ranks 1-2 the `second`. Returns each rank's message.
fn messages(kind: ErrorKind, first: Call, second: Call) -> Vec<String> {
    job(Config::new(), 3, move |comm| {
        let error = if comm.rank() == 0 { first(&comm) } else { second(&comm) }.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert_eq!(comm.allreduce_async("x", [1], ReduceOp::Sum).wait()?, [3]);
        Ok(error.to_string())
    })
}

fn sum<T: ringfuse::Element + Default>(comm: &Communicator, shape: &[usize]) -> Result<()> {
    comm.allreduce(
        "x",
        &mut Shaped::new(vec![T::default(); shape.iter().product()], shape),
        ReduceOp::Sum,
    )
}

#[test]
fn a_mismatch_gives_both_sides_on_all_ranks() {
    let cases: [(Call, Call, &str); 10] = [
        (
            |c| sum::<f32>(c, &[1000]),
            |c| sum::<f32>(c, &[1001]),
            r#"allreduce "x": rank 0 sent f32[1000] but ranks 1-2 sent f32[1001]"#,
        ),
        (
            |c| sum::<f32>(c, &[2, 3]),
            |c| sum::<f32>(c, &[3, 2]),
            r#"allreduce "x": rank 0 sent f32[2, 3] but ranks 1-2 sent f32[3, 2]"#,
        ),
        (
            |c| sum::<f32>(c, &[4]),
            |c| sum::<bf16>(c, &[4]),
            r#"allreduce "x": rank 0 sent f32[4] but ranks 1-2 sent bf16[4]"#,
        ),
        (
            |c| sum::<i32>(c, &[1]),
            |c| c.allreduce("x", &mut [0], ReduceOp::Max),
            r#"allreduce "x": rank 0 asked for Sum but ranks 1-2 asked for Max"#,
        ),
        (
            |c| sum::<i32>(c, &[1]),
            |c| c.allreduce("x", &mut [0], ReduceOptions::new(ReduceOp::Sum).postscale(0.5)),
            r#"allreduce "x": rank 0 gave postscale 1 but ranks 1-2 gave postscale 0.5"#,
        ),
        (
            |c| c.broadcast("x", &mut [0], 0),
            |c| c.broadcast("x", &mut [0], 2),
            r#"broadcast "x": rank 0 gave root 0 but ranks 1-2 gave root 2"#,
        ),
        (
            |c| sum::<i32>(c, &[1]),
            |c| c.broadcast("x", &mut [0], 0),
            r#"allreduce "x": rank 0 called allreduce but ranks 1-2 called broadcast"#,
        ),
        (
            |c| c.allgather("x", &Shaped::new([0; 4], [2, 2])).map(drop),
            |c| c.allgather("x", &Shaped::new([0; 3], [1, 3])).map(drop),
            r#"allgather "x": rank 0 sent i32[_, 2] but ranks 1-2 sent i32[_, 3]"#,
        ),
        (
            |c| c.grouped_allreduce("x", &mut [vec![0], vec![0]], ReduceOp::Sum),
            |c| c.grouped_allreduce("x", &mut [vec![0], vec![0, 0]], ReduceOp::Sum),
            r#"allreduce "x": rank 0 sent i32[1] as tensor 1 but ranks 1-2 sent i32[2] as tensor 1"#,
        ),
        (
            |c| sum::<i32>(c, &[1]),
            |c| c.grouped_allreduce("x", &mut [[0], [0]], ReduceOp::Sum),
            r#"allreduce "x": rank 0 sent 1 tensor but ranks 1-2 sent 2 tensors"#,
        ),
    ];
    for (first, second, expected) in cases {
        assert_eq!(messages(ErrorKind::Mismatch, first, second), [expected; 3]);
    }
}

#[test]
fn a_refused_call_takes_its_round() {
    let cases: [(Call, &str); 10] = [
        (|c| c.broadcast("x", &mut [0], 3), "root 3 is out of range for a communicator of size 3"),
        (
            |c| c.alltoall("x", &[0; 4], Some(&[1, 1, 1])).map(drop),
            "the splits add up to 3 rows but the tensor has 4",
        ),
        (
            |c| c.alltoall("x", &[0; 1], Some(&[usize::MAX, 1, 1])).map(drop),
            "the splits add up to 18446744073709551617",
        ),
        (|c| c.alltoall("x", &[0; 4], Some(&[2, 2])).map(drop), "there are 2 splits for 3 ranks"),
        (|c| c.alltoall("x", &[0; 4], None).map(drop), "4 rows do not divide evenly among 3 ranks"),
        (
            |c| c.allreduce("x", &mut Shaped::new([0; 5], [2, 3]), ReduceOp::Sum),
            "shape [2, 3] has 6 elements but its buffer has 5",
        ),
        (
            |c| c.allgather("x", &Shaped::new([0; 0], [0, usize::MAX, 2])).map(drop),
            "over the limit",
        ),
        (|c| c.allgather("x", &Shaped::new([0], [])).map(drop), "a scalar has no rows"),
        (
            |c| c.allreduce("x", &mut [0], ReduceOptions::new(ReduceOp::Sum).prescale(f64::NAN)),
            "must both be finite",
        ),
        (|c| c.grouped_allreduce("x", &mut vec![[0]; 70_000], ReduceOp::Sum), "the limit is 65536"),
    ];
    for (refused, expected) in cases {
        let messages = messages(ErrorKind::InvalidArgument, refused, |c| sum::<i32>(c, &[1]));
        assert_mentions(&messages[0], &["\"x\"", expected]);
        assert_eq!(messages[1..], vec![format!("{} (on rank 0)", messages[0]); 2]);
    }
}

#[test]
fn a_failed_operation_returns_its_buffer_unchanged_and_spares_its_neighbours() {
    job(Config::new(), 2, |comm| {
        let before = comm.allreduce_async("before", [1], ReduceOp::Sum);
        let bad = comm.allreduce_async("bad", vec![7; 2 + comm.rank()], ReduceOp::Sum);
        let after = comm.allreduce_async("after", [2], ReduceOp::Sum);
        assert_eq!(bad.wait_or_recover().unwrap_err().1, vec![7; 2 + comm.rank()]);
        assert_eq!((before.wait()?, after.wait()?), ([2], [4]));
        Ok(())
    });
}

#[test]
fn a_name_in_use_is_a_local_error_that_takes_no_round() {
    job(Config::new(), 2, |comm| {
        let first = comm.allreduce_async("x", [1], ReduceOp::Sum);
        if comm.rank() == 1 {
            let (error, buffer) =
                comm.allreduce_async("x", [100], ReduceOp::Sum).wait_or_recover().unwrap_err();
            assert_eq!((error.kind(), buffer), (ErrorKind::InvalidArgument, [100]));
            assert_mentions(error, &["\"x\"", "already has an operation of that name"]);
        }
        assert_eq!(first.wait()?, [2]);
        assert_eq!(comm.allreduce_async("x", [3], ReduceOp::Sum).wait()?, [6]);
        Ok(())
    });
}

#[test]
fn any_text_within_the_limit_is_a_name() {
    job(Config::new(), 2, |comm| {
        for name in ["", "join", "a\n\"b\"\0", &"é".repeat(512)] {
            assert_eq!(comm.allreduce_async(name, [1], ReduceOp::Sum).wait()?, [2]);
        }
        let error = comm.allreduce(&"€".repeat(342), &mut [1], ReduceOp::Sum).unwrap_err();
        assert_mentions(error, &["1026 bytes", "the limit is 1024"]);
        assert_mentions(comm.broadcast("a\nb", &mut [0], 9).unwrap_err(), &[r#""a\nb""#]);
        Ok(())
    });
}

#[test]
fn a_closed_communicator_refuses_work() {
    job(Config::new(), 2, |comm| {
        let set = comm.process_set(0..2)?;
        comm.close()?;
        assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(set.allgather("x", &[1]).unwrap_err().kind(), ErrorKind::Closed);
        comm.close()
    });
}

#[test]
fn a_call_that_a_layer_above_has_refused_fails_on_the_other_ranks() {
    job(Config::new(), 2, |comm| {
        if comm.rank() == 0 {
            comm.refuse("x", "it is no tensor")?;
        } else {
            let error = comm.allreduce("x", &mut [1], ReduceOp::Sum).unwrap_err();
            assert_mentions(error, &["it is no tensor (on rank 0)"]);
        }
        comm.allreduce("x", &mut [1], ReduceOp::Sum)
    });
}
