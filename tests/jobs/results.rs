//! Cases in which such libraries have returned wrong numbers.

use std::time::Duration;

use ringfuse::{
    Communicator, Compression, Config, ReduceOp, ReduceOptions, Result, Shaped, bf16, f16,
};

use crate::{TRANSPORTS, job, on_each_transport};

#[test]
fn a_name_can_change_its_operation_and_its_rows() {
    on_each_transport(3, |comm| {
        let rank = comm.rank() as i32;
        for step in 0..3 {
            assert_eq!(
                comm.allreduce_async("x", [rank + step], ReduceOp::Sum).wait()?,
                [3 + 3 * step]
            );
        }
        assert_eq!(comm.broadcast_async("x", [rank], 2).wait()?, [2]);
        for rows in [1, 4, 0, 4] {
            let gathered = comm.allgather("x", &vec![rank; if rank == 1 { rows } else { 1 }])?;
            assert_eq!(gathered.into_inner(), [vec![0], vec![1; rows], vec![2]].concat());
        }
        Ok(())
    });
}

#[test]
fn half_averages_neither_overflow_nor_flush() {
    for ranks in [4, 7] {
        on_each_transport(ranks, |comm| extreme_half_averages(&comm));
    }
}

pub fn extreme_half_averages(comm: &Communicator) -> Result<()> {
    for len in [1, 50_000] {
        for value in [f16::from_f32(32768.0), f16::MAX, f16::MIN, f16::from_bits(1)] {
            assert_eq!(
                comm.allreduce_async("x", vec![value; len], ReduceOp::Average).wait()?,
                vec![value; len]
            );
        }
        for value in [bf16::MAX, bf16::MIN, bf16::from_bits(1)] {
            assert_eq!(
                comm.allreduce_async("x", vec![value; len], ReduceOp::Average).wait()?,
                vec![value; len]
            );
        }
        let compressed = ReduceOptions::new(ReduceOp::Average).compression(Compression::F16);
        assert_eq!(
            comm.allreduce_async("x", vec![32768.0_f32; len], compressed).wait()?,
            vec![32768.0; len]
        );
    }
    Ok(())
}

#[test]
fn integer_averages_divide_an_exact_sum() {
    job(Config::new(), 49, |comm| {
        assert_eq!(comm.allreduce_async("x", [1_i32], ReduceOp::Average).wait()?, [1]);
        Ok(())
    });
    on_each_transport(2, |comm| {
        assert_eq!(comm.allreduce_async("x", [100_i8], ReduceOp::Average).wait()?, [100]);
        assert_eq!(
            comm.allreduce_async("x", [[-3, -4][comm.rank()]], ReduceOp::Average).wait()?,
            [-3]
        );
        assert_eq!(
            comm.allreduce_async("x", [u64::MAX - 1], ReduceOp::Average).wait()?,
            [u64::MAX - 1]
        );
        assert_eq!(
            comm.allreduce_async("x", [i64::MIN + 1], ReduceOp::Average).wait()?,
            [i64::MIN + 1]
        );
        Ok(())
    });
}

#[test]
fn bits_do_not_depend_on_timing_or_fusion() {
    for transport in TRANSPORTS {
        assert_reproducible(20, |config, run| {
            job(config.transport(transport), 3, move |comm| order_dependent_sums(&comm, run))
        });
    }
}

/// `job` gives each rank's [`order_dependent_sums`] in one run.
pub fn assert_reproducible(runs: u64, job: impl Fn(Config, u64) -> Vec<Vec<Vec<f32>>>) {
    let config = |run| Config::new().fusion_threshold([0, 300, 20_000, 1 << 30][run as usize % 4]);
    let results: Vec<_> = (0..runs).flat_map(|run| job(config(run), run)).collect();
    assert!(results[0][49].contains(&0.0) && results[0][49].contains(&1.0), "the order matters");
    assert!(results.iter().all(|result| *result == results[0]));
}

pub fn order_dependent_sums(comm: &Communicator, run: u64) -> Result<Vec<Vec<f32>>> {
    let mut rng = fastrand::Rng::with_seed(run * 100 + comm.rank() as u64);
    let mut order: Vec<usize> = (0..50).collect();
    rng.shuffle(&mut order);
    // Each sum is 0 or 1, depending on its order.
    let term = |at| {
        let mut terms = vec![1e8, 1.0, -1e8];
        terms.resize(comm.size(), 0.0);
        fastrand::Rng::with_seed(at).shuffle(&mut terms);
        terms[comm.rank()]
    };
    let terms: Vec<f32> = (0..97).map(term).collect();
    let mut pending = Vec::new();
    for index in order {
        std::thread::sleep(Duration::from_micros(rng.u64(..100)));
        let values: Vec<f32> = terms.iter().copied().cycle().take(1 + index * index * 9).collect();
        pending.push((index, comm.allreduce_async(&index.to_string(), values, ReduceOp::Sum)));
    }
    pending.sort_by_key(|(index, _)| *index);
    pending.into_iter().map(|(_, pending)| pending.wait()).collect()
}

#[test]
fn a_batch_of_many_small_tensors_is_right() {
    on_each_transport(3, |comm| {
        for (count, longest) in [(50, 700), (900, 300), (40, 9000)] {
            let tensor = |index: i64, factor: i64| {
                (0..index * 37 % longest).map(move |it| (it + index) * factor)
            };
            let all = |factor| (0..count).map(|index| tensor(index, factor).collect()).collect();
            let own: Vec<Vec<i64>> = all(comm.rank() as i64 + 1);
            assert!(comm.grouped_allreduce_async("x", own, ReduceOp::Sum).wait()? == all(6));
        }
        Ok(())
    });
}

#[test]
fn empty_and_tiny_tensors_keep_their_shapes() {
    on_each_transport(4, |comm| {
        let rank = comm.rank();
        for len in [0, 1, 3] {
            assert_eq!(
                comm.allreduce_async("x", vec![1_u16; len], ReduceOp::Sum).wait()?,
                vec![4; len]
            );
            assert_eq!(comm.broadcast_async("x", vec![rank as u8; len], 3).wait()?, vec![3; len]);
            assert_eq!(comm.allgather("x", &vec![0_u8; len])?.shape(), [4 * len]);
            assert_eq!(
                comm.reducescatter("x", &vec![1; len], ReduceOp::Sum)?.as_slice(),
                vec![4; usize::from(rank < len)]
            );
        }
        let (no_rows, empty_rows) =
            (Shaped::new([0.0_f32; 0], [0, 5]), Shaped::new([0.0_f32; 0], [8, 0]));
        assert_eq!(
            comm.allreduce_async("x", no_rows.clone(), ReduceOp::Average).wait()?.shape(),
            [0, 5]
        );
        assert_eq!(comm.allgather("x", &no_rows)?.shape(), [0, 5]);
        assert_eq!(comm.alltoall("x", &no_rows, None)?.shape(), [0, 5]);
        assert_eq!(comm.reducescatter("x", &no_rows, ReduceOp::Sum)?.shape(), [0, 5]);
        assert_eq!(comm.allgather("x", &empty_rows)?.shape(), [32, 0]);
        assert_eq!(comm.alltoall("x", &empty_rows, None)?.counts(), [2; 4]);
        assert_eq!(comm.reducescatter("x", &empty_rows, ReduceOp::Sum)?.shape(), [2, 0]);
        assert_eq!(
            comm.allreduce_async("x", Shaped::new([1], []), ReduceOp::Sum).wait()?.into_inner(),
            [4]
        );
        assert!(comm.grouped_allgather::<Vec<u8>>("x", &[])?.is_empty());
        comm.grouped_allreduce::<Vec<u8>>("x", &mut [], ReduceOp::Sum)
    });
}

#[test]
fn a_nan_on_any_rank_survives_every_reduction() {
    on_each_transport(3, |comm| {
        for op in
            [ReduceOp::Sum, ReduceOp::Average, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product]
        {
            for compression in [Compression::None, Compression::F16, Compression::Bf16] {
                let values: Vec<f32> =
                    (0..200).map(|at| if at % 4 == comm.rank() { f32::NAN } else { 1.0 }).collect();
                let values = comm
                    .allreduce_async("x", values, ReduceOptions::new(op).compression(compression))
                    .wait()?;
                assert!(
                    values.iter().enumerate().all(|(at, value)| value.is_nan() == (at % 4 != 3)),
                    "{op:?} {compression:?}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn large_tensors_of_mixed_types_fuse_correctly() {
    on_each_transport(3, |comm| large_mixed_tensors(&comm));
}

/// For an odd number of ranks.
pub fn large_mixed_tensors(comm: &Communicator) -> Result<()> {
    const LEN: usize = 1_300_003;
    let value = |at: usize, rank: usize| (at % 61 + rank) as u8;
    let of = |rank: usize| (0..LEN).map(move |at| value(at, rank));
    let (rank, size) = (comm.rank(), comm.size());
    let bytes = comm.allreduce_async("bytes", of(rank).collect::<Vec<u8>>(), ReduceOp::Max);
    let floats = comm.allreduce_async(
        "floats",
        of(rank).map(f32::from).collect::<Vec<_>>(),
        ReduceOp::Average,
    );
    let longs = comm.allreduce_async(
        "longs",
        of(rank).map(i64::from).collect::<Vec<_>>(),
        ReduceOp::Average,
    );
    let spread = comm.broadcast_async("spread", of(rank).collect::<Vec<u8>>(), 1);
    let gathered = comm.allgather_async("gathered", of(rank).collect::<Vec<u8>>());
    let share = comm.reducescatter_async(
        "share",
        of(rank).map(f64::from).collect::<Vec<_>>(),
        ReduceOp::Min,
    );
    assert!(bytes.wait()?.into_iter().eq(of(size - 1)));
    assert!(floats.wait()?.into_iter().eq(of(size / 2).map(f32::from)));
    assert!(longs.wait()?.into_iter().eq(of(size / 2).map(i64::from)));
    assert!(spread.wait()?.into_iter().eq(of(1)));
    assert!(gathered.wait()?.into_inner().into_iter().eq((0..size).flat_map(of)));
    let rows = |rank| LEN / size + usize::from(rank < LEN % size);
    let (start, len) = ((0..rank).map(rows).sum(), rows(rank));
    assert!(share.wait()?.into_inner().into_iter().eq(of(0).skip(start).take(len).map(f64::from)));
    Ok(())
}

#[test]
#[ignore = "needs 5 GiB of memory; scripts/test --large runs it"]
fn tensors_beyond_two_gibibytes_are_exact() {
    on_each_transport(2, |comm| beyond_two_gibibytes(&comm));
}

pub fn beyond_two_gibibytes(comm: &Communicator) -> Result<()> {
    let markers = [0, 1 << 31, (1 << 31) + 7];
    let mut bytes = vec![0_u8; (1 << 31) + 8];
    markers.iter().for_each(|&at| bytes[at] = 10 + comm.rank() as u8);
    comm.allreduce("x", &mut bytes, ReduceOp::Sum)?;
    assert_eq!(markers.map(|at| bytes[at]), [21; 3]);
    markers.iter().for_each(|&at| bytes[at] = 1 + comm.rank() as u8);
    comm.broadcast("x", &mut bytes, 1)?;
    assert_eq!(markers.map(|at| std::mem::take(&mut bytes[at])), [2; 3]);
    assert!(bytes.chunks(4096).all(|page| page == &[0; 4096][..page.len()]));
    Ok(())
}
