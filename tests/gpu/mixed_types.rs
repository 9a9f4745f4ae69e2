//! Batches whose tensors differ in their element types, either within a group or through fusion.

use std::sync::Arc;

use ringfuse::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use ringfuse::erased::{self, Call, DType, Kind, Location, Output, RawTensor};
use ringfuse::{Communicator, ReduceOp, Result, UNNAMED, f16};
use support::model::{Memory, Value};

use crate::harness::{Gpu, Job, process_index};

/// Two of the types come twice, so their tensors share the fusion buffer. NCCL reduces the `f16` tensor
/// in place, and the `i16` tensor is widened.
const TYPES: [DType; 6] = [DType::F32, DType::U8, DType::F16, DType::F32, DType::I16, DType::U8];

/// A tensor of any type, as its bytes.
fn encode(dtype: DType, values: impl Iterator<Item = usize>) -> Vec<u8> {
    let bytes = |value: usize| match dtype {
        DType::F32 => (value as f32).to_ne_bytes().to_vec(),
        DType::F16 => f16::from_f32(value as f32).to_ne_bytes().to_vec(),
        DType::I16 => (value as i16).to_ne_bytes().to_vec(),
        _ => vec![value as u8],
    };
    values.flat_map(bytes).collect()
}

/// A group with one tensor of each of `TYPES`. `value` gets the tensor's and the element's index.
fn group(len: usize, value: impl Fn(usize, usize) -> usize) -> Vec<Vec<u8>> {
    let tensor = |(index, dtype)| encode(dtype, (0..len).map(|at| value(index, at)));
    TYPES.into_iter().enumerate().map(tensor).collect()
}

/// Runs a collective on a group, and returns the bytes of each result. `output_len` is the number of
/// elements in the outputs that the caller supplies for every second tensor, if it supplies any.
fn run(
    (comm, gpu): (&Communicator, &Gpu),
    kind: Kind,
    inputs: &[Vec<u8>],
    output_len: Option<usize>,
) -> Result<Vec<Vec<u8>>> {
    let raw = |memory: &CudaSlice<u8>, dtype: DType| {
        let (start, location) = (memory.device_ptr(&gpu.0).0, Location::Device(gpu.0.clone()));
        let shape = [memory.len() / dtype.size()];
        unsafe { RawTensor::new(dtype, &shape, start as *mut u8, location, true) }
    };
    let output = |index: usize| output_len.filter(|_| index % 2 == 1);
    let output = |index| output(index).map(|len| gpu.store(&vec![0_u8; len * TYPES[index].size()]));
    let buffers = inputs.iter().enumerate().map(|(index, input)| (gpu.store(input), output(index)));
    let buffers = Arc::new(buffers.collect::<Vec<_>>());
    let tensors = buffers.iter().zip(TYPES).map(|((input, output), dtype)| match output {
        Some(output) => raw(input, dtype).with_output(raw(output, dtype)),
        None => raw(input, dtype),
    });
    let call = Call::new("group", kind);
    let pending = erased::submit(comm, call, tensors.collect(), buffers.clone(), true)?;
    let mut results = pending.wait_on_stream()?.into_iter();
    let load = |(input, output): &(_, Option<_>)| match results.next() {
        Some(Output { storage: Some(storage), .. }) => {
            Gpu::load(&ringfuse::cuda::wrap_result::<u8>(storage, &gpu.0))
        }
        _ => Gpu::load(output.as_ref().unwrap_or(input)),
    };
    Ok(buffers.iter().map(load).collect())
}

#[test]
fn a_group_may_mix_types_and_supplied_outputs_with_and_without_a_joined_rank() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let (on, rank, sum) = ((&comm, &gpu), comm.rank(), ReduceOp::Sum.into());
        let value = |rank: usize, index: usize, at: usize| 20 * rank + index + at;
        let inputs = group(9, |index, at| value(rank, index, at));
        for active in [3, 2].into_iter().filter(|&active| rank < active) {
            let total = |index, at| (0..active).map(|rank| value(rank, index, at)).sum();
            let share = group(3, |index, at| total(index, 3 * rank + at));
            let gathered = group(9 * active, |index, at| value(at / 9, index, at % 9));
            for supplies in [false, true, rank == 0] {
                let run = |kind, len| run(on, kind, &inputs, supplies.then_some(len));
                assert_eq!(run(Kind::Allreduce(sum), 9)?, group(9, total));
                assert_eq!(run(Kind::Reducescatter(sum), 3)?, share);
                assert_eq!(run(Kind::Allgather, 9 * active)?, gathered);
            }
            let copy = run(on, Kind::Broadcast { root: 1 }, &inputs, None)?;
            assert_eq!(copy, group(9, |index, at| value(1, index, at)));
        }
        comm.join().map(drop)
    })
    .run_ok(3);
}

/// Submits two allreduces, one in place and one not. Returns a function that waits for their averages.
fn submit_averages<T: Value>(
    comm: &Communicator,
    gpu: &Gpu,
    convert: fn(u8) -> T,
) -> Box<dyn FnOnce()> {
    let store = |offset: u8| gpu.store(&[convert(offset + 2 * comm.rank() as u8); 33]);
    let in_place = comm.allreduce_async(UNNAMED, store(10), ReduceOp::Average);
    let into = comm.allreduce_into_async(UNNAMED, store(20), store(0), ReduceOp::Average);
    Box::new(move || {
        assert_eq!(Gpu::load(&in_place.wait().unwrap()), [convert(11); 33]);
        assert_eq!(Gpu::load(&into.wait().unwrap().1), [convert(21); 33]);
    })
}

#[test]
fn operations_of_different_types_fuse_into_one_batch() {
    Job::new(|| {
        let ([slow, gpu], comm) = ([0, 0].map(|_| Gpu::new(process_index())), ringfuse::init()?);
        let (comm, gpu) = (&comm, &gpu);
        // The first call on a device loads kernels, which waits for all its streams.
        comm.allreduce("warm-up", &mut gpu.store(&[1]), ReduceOp::Sum)?;
        // Two batches that cannot end keep the coordinator from sending the later operations.
        let (buffers, slow_kernel) = ([0, 0].map(|_| slow.store(&[1])), slow.block_stream());
        let submit = |buffer| comm.allreduce_async(UNNAMED, buffer, ReduceOp::Sum).wait_on_stream();
        let _in_flight = buffers.map(|buffer| submit(buffer).unwrap());
        let checks = [
            submit_averages(comm, gpu, f32::from),
            submit_averages(comm, gpu, f16::from),
            submit_averages(comm, gpu, f64::from),
            submit_averages(comm, gpu, u8::from),
            submit_averages(comm, gpu, i16::from),
            submit_averages(comm, gpu, i32::from),
            submit_averages(comm, gpu, u64::from),
        ];
        drop(slow_kernel);
        checks.into_iter().for_each(|check| check());
        // With fewer batches than types, at least one batch has mixed types.
        assert!(comm.stats().batches() < 3 + 7, "{:?}", comm.stats());
        Ok(())
    })
    .run_ok(2);
}
