//! Adasum against its definition.

use ringfuse::{Config, ErrorKind, ReduceOp, ReduceOptions, bf16};
use support::assert_mentions;

use crate::{job, on_each_transport};

/// `None` is a rank that has joined.
fn adasum(terms: &[Option<Vec<f64>>]) -> Option<Vec<f64>> {
    if let [one] = terms {
        return one.clone();
    }
    let (low, high) = terms.split_at(terms.len().next_power_of_two() / 2);
    let (a, b) = match (adasum(low), adasum(high)) {
        (Some(a), Some(b)) => (a, b),
        (a, b) => return a.or(b),
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let [of_a, of_b] = [&a, &b].map(|own| 1.0 - dot(&a, &b) / dot(own, own) / 2.0);
    Some(a.iter().zip(&b).map(|(a, b)| of_a * a + of_b * b).collect())
}

fn values(rank: usize, len: usize) -> Vec<f64> {
    let mut rng = fastrand::Rng::with_seed((rank * 1000 + len) as u64);
    (0..len).map(|_| f64::from(rng.f32() - 0.3)).collect()
}

#[test]
fn it_follows_the_tree_for_any_number_of_ranks_with_some_joined() {
    for (size, joined) in [(1, None), (2, None), (3, None), (4, Some(0)), (5, None), (7, Some(4))] {
        on_each_transport(size, move |comm| {
            let options = ReduceOptions::new(ReduceOp::Adasum).prescale(2.0).postscale(0.25);
            let lengths = if joined == Some(comm.rank()) { &[][..] } else { &[0, 1, 33, 600_000] };
            let submit = |&len: &usize| {
                let own: Vec<_> =
                    values(comm.rank(), len).into_iter().map(|it| it as f32).collect();
                comm.allreduce_async(&len.to_string(), own, options)
            };
            for pending in lengths.iter().map(submit).collect::<Vec<_>>() {
                let result = pending.wait()?;
                let term = |rank| (joined != Some(rank)).then(|| values(rank, result.len()));
                let expected = adasum(&(0..size).map(term).collect::<Vec<_>>()).unwrap();
                assert!(
                    result
                        .iter()
                        .zip(expected)
                        .all(|(&got, it)| (f64::from(got) - it / 2.0).abs() < 1e-6)
                );
            }
            comm.join().map(drop)
        });
    }
}

#[test]
fn orthogonal_tensors_add_up_equal_ones_average_and_zeros_change_nothing() {
    job(Config::new(), 3, |comm| {
        let mut group = [[0.0_f32; 3], [3.0; 3], [if comm.rank() == 1 { 5.0 } else { 0.0 }; 3]];
        group[0][comm.rank()] = 2.0;
        let mut group = group.map(|tensor| tensor.map(bf16::from_f32));
        comm.grouped_allreduce("group", &mut group, ReduceOp::Adasum)?;
        assert_eq!(group.map(|tensor| tensor.map(f32::from)), [[2.0; 3], [3.0; 3], [5.0; 3]]);
        Ok(())
    });
}

#[test]
fn the_bits_depend_on_neither_the_rank_nor_the_fusion() {
    let run = |threshold| {
        job(Config::new().fusion_threshold(threshold), 3, |comm| {
            let submit = |len: usize| {
                comm.allreduce_async(&len.to_string(), values(comm.rank(), len), ReduceOp::Adasum)
            };
            let pending: Vec<_> = (1..400).step_by(7).map(submit).collect();
            pending.into_iter().map(|one| one.wait()).collect::<ringfuse::Result<Vec<_>>>()
        })
    };
    let results = [run(0), run(1 << 20)].concat();
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn integers_and_reducescatter_are_refused() {
    job(Config::new(), 2, |comm| {
        let error = comm.allreduce("x", &mut [1], ReduceOp::Adasum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_mentions(error, &["needs floats"]);
        assert_mentions(
            comm.reducescatter("x", &[1.0], ReduceOp::Adasum).unwrap_err(),
            &["only for an allreduce"],
        );
        Ok(())
    });
}

#[test]
fn values_whose_squares_are_out_of_range_give_the_same_result_as_any_others() {
    job(Config::new(), 2, |comm| {
        for scale in [1.0, 1e200, 1e307, 1e-200, 1e-305] {
            let mut own: Vec<_> =
                values(comm.rank(), 33).into_iter().map(|it| it * scale).collect();
            comm.allreduce("x", &mut own, ReduceOp::Adasum)?;
            let expected = adasum(&[0, 1].map(|rank| Some(values(rank, 33)))).unwrap();
            assert!(
                own.iter().zip(expected).all(|(got, it)| (got / scale - it).abs() < 1e-12),
                "{own:?}"
            );
        }
        let mut parallel = [[1e-200], [1e200]][comm.rank()];
        comm.allreduce("x", &mut parallel, ReduceOp::Adasum)?;
        assert!((parallel[0] / 5e199 - 1.0_f64).abs() < 1e-12, "{parallel:?}");
        Ok(())
    });
}
