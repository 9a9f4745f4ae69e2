//! Values at the edges of their types, and tensors at the edges of the fusion buffer.

use ringfuse::cuda::Foreign;
use ringfuse::cuda::cudarc::driver::DevicePtr;
use ringfuse::{Communicator, Compression, Config, ReduceOp, ReduceOptions, Result, bf16, f16};
use support::model::{Memory, Value};

use crate::harness::{Gpu, Job, process_index};

/// The reduction of one value from each rank.
fn reduce<T: Value>(comm: &Communicator, gpu: &Gpu, values: [T; 3], op: ReduceOp) -> Result<T> {
    let mut buffer = gpu.store(&[values[comm.rank()]]);
    comm.allreduce("x", &mut buffer, op)?;
    Ok(Gpu::load(&buffer)[0])
}

#[test]
fn extreme_values_mean_what_they_do_on_the_host() {
    Job::new(|| {
        use ReduceOp::*;
        let (gpu, comm) = (&Gpu::new(process_index()), &ringfuse::init()?);
        let large = f16::from_f32(32768.0);
        assert_eq!(reduce(comm, gpu, [large; 3], Average)?, large);
        let large = bf16::from_f32(2_f32.powi(127));
        assert_eq!(reduce(comm, gpu, [large; 3], Average)?, large);
        assert_eq!(reduce(comm, gpu, [100_i8; 3], Average)?, 100);
        assert_eq!(reduce(comm, gpu, [-7_i16, 0, 0], Average)?, -2);
        assert_eq!(reduce(comm, gpu, [i64::MIN; 3], Average)?, i64::MIN);
        assert_eq!(reduce(comm, gpu, [u64::MAX, u64::MAX, u64::MAX - 1], Average)?, u64::MAX - 1);
        assert_eq!(reduce(comm, gpu, [u16::MAX, 2, 0], Sum)?, 1);
        assert_eq!(
            reduce(comm, gpu, [f32::INFINITY, -1.0, f32::NEG_INFINITY], Min)?,
            f32::NEG_INFINITY
        );
        for op in [Min, Max] {
            assert!(reduce(comm, gpu, [1.0, f32::NAN, -1.0], op)?.is_nan());
            assert!(reduce(comm, gpu, [-f64::NAN, 1.0, -1.0], op)?.is_nan());
            assert!(reduce(comm, gpu, [f16::ONE, f16::ZERO, f16::NAN], op)?.is_nan());
        }
        Ok(())
    })
    .run_ok(3);
}

/// Checks each way of reducing tensors in which all ranks have the same `values`.
fn assert_reduces_to_itself<T: Value>(
    (comm, gpu): (&Communicator, &Gpu),
    values: &[T],
    options: ReduceOptions,
) -> Result<()> {
    let mut all = gpu.store(values);
    comm.allreduce("x", &mut all, options)?;
    assert_eq!(Gpu::load(&all), values, "{options:?}");
    comm.reduce("x", &mut all, options, 1)?;
    assert_eq!(Gpu::load(&all), values, "{options:?}");
    let share = comm.reducescatter("x", &gpu.store(&values.repeat(comm.size())), options)?;
    assert_eq!(Gpu::load(share.get_ref()), values, "{options:?}");
    Ok(())
}

#[test]
fn an_average_or_a_scaled_sum_keeps_every_value_of_f16() {
    Job::new(|| {
        let on = (&ringfuse::init()?, &Gpu::new(process_index()));
        let finite = (1..=u16::MAX).map(f16::from_bits).filter(|value| value.is_finite());
        let halves: Vec<_> = finite.collect();
        let [average, sum] = [ReduceOp::Average, ReduceOp::Sum].map(ReduceOptions::new);
        for options in [
            average,
            average.prescale(0.125).postscale(8.0),
            sum.prescale(0.25),
            sum.postscale(0.25),
        ] {
            assert_reduces_to_itself(on, &halves, options)?;
        }
        assert_reduces_to_itself(on, &[bf16::MIN_POSITIVE, bf16::MAX], average)
    })
    .run_ok(4);
}

#[test]
fn tensors_beyond_the_fusion_buffer_are_exact_with_and_without_a_joined_rank() {
    Job::new(|| {
        const LEN: usize = 3_000_001;
        let (gpu, comm) =
            (Gpu::new(process_index()), Config::new().fusion_threshold(1 << 20).init()?);
        let values =
            |scale: usize, len| (0..len).map(|at| (at % 61 * scale) as f32).collect::<Vec<_>>();
        let rank = comm.rank();
        for active in [3, 2].into_iter().filter(|&active| rank < active) {
            let (own, total) = (values(rank + 1, LEN), values((1..=active).sum(), LEN));
            let narrow = ReduceOptions::new(ReduceOp::Sum).compression(Compression::F16);
            for options in [
                ReduceOp::Sum.into(),
                narrow,
                ReduceOptions::new(ReduceOp::Sum).prescale(0.5).postscale(2.0),
            ] {
                let mut group = [gpu.store(&own[..7]), gpu.store(&own), gpu.store(&own[..100])];
                comm.grouped_allreduce("sum", &mut group, options)?;
                assert!(group.iter().all(|sum| Gpu::load(sum) == total[..sum.len()]));
            }
            for len in [LEN, LEN - 1] {
                let share = comm.reducescatter("share", &gpu.store(&own[..len]), ReduceOp::Sum)?;
                let first = rank * (len / 3) + rank.min(len % 3);
                assert!(
                    Gpu::load(share.get_ref())
                        == total[first..][..len / 3 + usize::from(rank < len % 3)]
                );
            }
            for step in [0, 1] {
                let part = |rank: usize| values(rank + 1, 1_500_000 + step * rank);
                let gathered = comm.allgather("parts", &gpu.store(&part(rank)))?;
                assert!(
                    Gpu::load(gathered.get_ref()) == (0..active).flat_map(part).collect::<Vec<_>>()
                );
            }
            let mut copy = gpu.store(&own);
            comm.broadcast("copy", &mut copy, 1)?;
            assert!(Gpu::load(&copy) == values(2, LEN));
        }
        comm.join().map(drop)
    })
    .run_ok(3);
}

#[test]
fn unaligned_views_and_raw_pointers_leave_their_neighbours_alone() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let mut floats = gpu.store(&[1.0_f32; 100]);
        let mut bytes = gpu.store(&[1_u8; 100]);
        let (_, mut rest) = floats.split_at_mut(1);
        let (first, mut rest) = rest.split_at_mut(40);
        comm.grouped_allreduce(
            "views",
            &mut [first, rest.slice_mut(2..50)],
            ReduceOptions::new(ReduceOp::Sum).postscale(2.0),
        )?;
        comm.allreduce("bytes", &mut bytes.slice_mut(3..90), ReduceOp::Sum)?;
        assert_eq!(
            Gpu::load(&floats),
            [&[1.0][..], &[4.0; 40], &[1.0; 2], &[4.0; 48], &[1.0; 9]].concat()
        );
        assert_eq!(Gpu::load(&bytes), [&[1][..], &[1; 2], &[2; 87], &[1; 10]].concat());

        let owner = std::sync::Arc::new(gpu.store(&[5_i64; 4]));
        let address = owner.device_ptr(&gpu.0).0 + 8;
        let foreign = unsafe { Foreign::<i64>::new(address, 2, gpu.0.clone(), owner.clone()) };
        let foreign = comm.allreduce_async("raw", foreign, ReduceOp::Sum).wait()?;
        assert_eq!(Gpu::load(&owner), [5, 10, 10, 5]);
        assert_eq!(Gpu::load(comm.allgather("raw", &foreign)?.get_ref()), [10; 4]);
        Ok(())
    })
    .run_ok(2);
}

#[test]
fn a_submitters_per_thread_stream_and_current_device_are_respected() {
    Job::new(|| {
        use ringfuse::cuda::cudarc::driver::result::ctx;
        let gpus = Gpu::all(2);
        let (gpu, comm) = (Gpu(gpus[0].0.context().per_thread_stream()), ringfuse::init()?);
        for round in 0..20 {
            let input = gpu.store(&[round; 1000]);
            gpus[1].0.context().bind_to_thread().unwrap();
            let gathered = comm.allgather_async("x", input).wait_on_stream()?;
            assert_eq!(ctx::get_current().unwrap(), Some(gpus[1].0.context().cu_ctx()));
            assert_eq!(Gpu::load(gathered.get_ref()), [round; 2000]);
        }
        comm.barrier()
    })
    .run_ok(2);
}
