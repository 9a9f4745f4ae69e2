//! Collectives that write their result to an output which the caller supplies.

use ringfuse::ReduceOp::{Average, Min, Sum};
use ringfuse::{Communicator, Compression, ErrorKind, ReduceOptions, Result, f16};
use support::assert_mentions;
use support::model::{Memory, Value};

use crate::harness::{Gpu, Job, double, process_index};

/// Checks that an allreduce and a reducescatter into an output give what they give on the host, and
/// leave their inputs unchanged. The values are multiples of 6, so that every result is exact.
fn check_reductions<T: Value>(
    comm: &Communicator,
    gpu: &Gpu,
    convert: fn(u8) -> T,
    options: impl Into<ReduceOptions>,
) -> Result<()> {
    let (rank, options) = (comm.rank(), options.into());
    // 3 ranks get equal shares of 99 elements and unequal shares of 100. Of 1, two ranks get nothing.
    for len in [99, 100, 1, 0] {
        let values: Vec<T> = (0..len).map(|at| convert(6 * (at % 5 + rank as u8))).collect();
        let input = gpu.store(&values);
        let stale = |len| gpu.store(&vec![convert(1); len]);

        let expected = comm.allreduce_async("host", values.clone(), options).wait()?;
        let mut output = stale(expected.len());
        comm.allreduce_into("x", &input, &mut output, options)?;
        assert_eq!(Gpu::load(&output), expected, "{options:?}");
        let pending = comm.allreduce_into_async("x", input, stale(expected.len()), options);
        let (input, output) = pending.wait_on_stream()?;
        assert_eq!(Gpu::load(&output), expected, "{options:?}");

        // Rank 0 works in place while the others do not.
        let mut output = if rank == 0 { gpu.store(&values) } else { stale(values.len()) };
        match rank {
            0 => comm.allreduce("x", &mut output, options)?,
            _ => comm.allreduce_into("x", &input, &mut output, options)?,
        }
        assert_eq!(Gpu::load(&output), expected, "{options:?}");

        let expected = comm.reducescatter("host", &values, options)?.as_slice().to_vec();
        let mut output = stale(expected.len());
        match rank {
            0 => output = comm.reducescatter("x", &input, options)?.into_inner(),
            _ => comm.reducescatter_into("x", &input, &mut output, options)?,
        }
        assert_eq!(Gpu::load(&output), expected, "{options:?}");
        let pending = comm.reducescatter_into_async("x", input, stale(expected.len()), options);
        let (input, output) = pending.wait()?;
        assert_eq!((Gpu::load(&output), Gpu::load(&input)), (expected, values), "{options:?}");
    }
    Ok(())
}

#[test]
fn reductions_match_the_host_and_keep_their_inputs_with_and_without_a_joined_rank() {
    Job::new(|| {
        let (gpu, comm) = (&Gpu::new(process_index()), &ringfuse::init()?);
        let scaled = ReduceOptions::new(Sum).prescale(0.5).postscale(2.0);
        // In the second pass rank 2 has joined, so everything goes through the fusion buffer.
        for _ in [3, 2].into_iter().filter(|&active| comm.rank() < active) {
            // NCCL can reduce these in the caller's memory.
            check_reductions(comm, gpu, f32::from, Sum)?;
            check_reductions(comm, gpu, f32::from, scaled)?;
            check_reductions(comm, gpu, f64::from, Average)?;
            check_reductions(comm, gpu, f16::from, Average)?;
            check_reductions(comm, gpu, i32::from, scaled)?;
            // These change their format, and so always go through the fusion buffer.
            check_reductions(comm, gpu, f32::from, scaled.compression(Compression::F16))?;
            check_reductions(comm, gpu, f32::from, Min)?;
            check_reductions(comm, gpu, i16::from, Sum)?;
            check_reductions(comm, gpu, u64::from, Average)?;
        }
        comm.join().map(drop)
    })
    .run_ok(3);
}

#[test]
fn allgather_and_alltoall_fill_only_the_start_of_a_longer_output() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let rank = comm.rank();
        let padded = |values: &[u16]| [values, &[999; 20][values.len()..]].concat();
        for active in [3, 2].into_iter().filter(|&active| rank < active) {
            for lengths in [[4, 4, 4], [3, 0, 5], [0, 0, 0]] {
                let part = |rank: usize| (0..lengths[rank]).map(move |at| 100 * rank as u16 + at);
                let values: Vec<_> = part(rank).collect();
                let expected = padded(&(0..active).flat_map(part).collect::<Vec<_>>());
                let rows: Vec<_> =
                    (0..3).map(|it| if it < active { part(it).len() } else { 0 }).collect();

                let (input, mut output) = (gpu.store(&values), gpu.store(&padded(&[])));
                assert_eq!(comm.allgather_into("x", &input, &mut output)?, rows);
                assert_eq!(Gpu::load(&output), expected);
                let pending = comm.allgather_into_async("x", input, gpu.store(&padded(&[])));
                let ((input, output), counts) = pending.wait_on_stream()?;
                assert_eq!((Gpu::load(&input), Gpu::load(&output)), (values, expected));
                assert_eq!(counts, rows);
            }

            let len =
                |from: usize, to: usize| if from.max(to) < active { 2 * from + to } else { 0 };
            let part = |from: usize, to: usize| vec![(10 * from + to) as u16; len(from, to)];
            let values = [0, 1, 2].map(|to| part(rank, to)).concat();
            let expected = padded(&[0, 1, 2].map(|from| part(from, rank)).concat());
            let splits = [0, 1, 2].map(|to| len(rank, to));
            let rows = [0, 1, 2].map(|from| len(from, rank));

            let (input, mut output) = (gpu.store(&values), gpu.store(&padded(&[])));
            assert_eq!(comm.alltoall_into("x", &input, &mut output, Some(&splits))?, rows);
            assert_eq!(Gpu::load(&output), expected);
            let output = gpu.store(&padded(&[]));
            let pending = comm.alltoall_into_async("x", input, output, Some(&splits));
            let ((input, output), counts) = pending.wait_on_stream()?;
            assert_eq!((Gpu::load(&input), Gpu::load(&output)), (values, expected));
            assert_eq!(counts, rows);
        }
        comm.join().map(drop)
    })
    .run_ok(3);
}

#[test]
fn one_ranks_short_output_fails_the_operation_on_all_ranks() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let input = gpu.store(&[1; 4]);
        let fails = |needed: usize, phrase, call: &dyn Fn(&mut _) -> Result<()>| {
            // Rank 1's output is one element too short.
            let stale = vec![7; needed - comm.rank()];
            let mut output = gpu.store(&stale);
            let error = call(&mut output).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
            assert_mentions(error, &["\"x\"", phrase]);
            assert_eq!(Gpu::load(&output), stale);
        };
        fails(4, "the output has 3", &|output| comm.allreduce_into("x", &input, output, Sum));
        fails(2, "the output has 1", &|output| comm.reducescatter_into("x", &input, output, Sum));
        fails(8, "room for 7", &|output| comm.allgather_into("x", &input, output).map(drop));
        fails(4, "room for 3", &|output| comm.alltoall_into("x", &input, output, None).map(drop));

        let mut output = gpu.store(&[0; 4]);
        comm.allreduce_into("x", &input, &mut output, Sum)?;
        assert_eq!(Gpu::load(&output), [2; 4]);
        Ok(())
    })
    .run_ok(2);
}

#[test]
fn an_input_and_an_output_on_different_streams_are_both_ordered() {
    let job = Job::new(|| {
        let (gpus, comm) = ([0, 0].map(|_| Gpu::new(process_index())), ringfuse::init()?);
        comm.allreduce("warm-up", &mut gpus[0].store(&[0]), Sum)?;
        for slow in [0, 1] {
            let (mut input, values) = (gpus[0].store(&[0; 100]), gpus[0].store(&[21; 100]));
            let mut output = gpus[1].store(&[7; 100]);
            // The operation must wait for the write to its input, and for the one to its output.
            let slow_kernel = gpus[slow].block_stream();
            gpus[0].0.memcpy_dtod(&values, &mut input).unwrap();
            gpus[1].0.memset_zeros(&mut output).unwrap();
            let pending = comm.allreduce_into_async("x", input, output, Sum);
            let (mut input, output) = pending.wait_on_stream()?;
            // Later work on both streams must wait for the operation.
            gpus[0].0.memset_zeros(&mut input).unwrap();
            let copy = gpus[1].0.clone_dtod(&output).unwrap();
            comm.allreduce("all have launched", &mut [0], Sum)?;
            drop(slow_kernel);
            assert_eq!([Gpu::load(&copy), Gpu::load(&output)], [[42; 100]; 2]);
        }
        Ok(())
    });
    job.run_ok(2);
}

#[test]
fn a_supplied_output_costs_no_allocation_and_no_copy() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let (input, mut output) = (gpu.store(&[1.0_f32; 4]), gpu.store(&[0.0_f32; 8]));
        comm.allreduce("warm-up", &mut output, Sum)?;
        let counters = || ["kernels", "library resources"].map(double::get);
        let before = counters();
        comm.allreduce_into("x", &input, &mut output.slice_mut(..4), Sum)?;
        comm.reducescatter_into("x", &input, &mut output.slice_mut(..2), Sum)?;
        comm.allgather_into("x", &input, &mut output)?;
        assert_eq!(counters(), before);
        comm.barrier()
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}
