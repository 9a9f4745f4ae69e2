//! Who allocates a result and when, and what happens if the GPU has no memory for it.

use std::any::Any;
use std::sync::Arc;

use ringfuse::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use ringfuse::cuda::{Allocator, AllocatorStream};
use ringfuse::erased::{self, Call, DType, Kind, Location, Output, RawTensor, Storage};
use ringfuse::{Communicator, ErrorKind, Pending, ReduceOp, Result};
use support::assert_mentions;
use support::model::Memory;

use crate::harness::{Gpu, Job, double, process_index, variant};

/// Like PyTorch's allocator, this one hands out memory that kernels on its stream are still writing.
struct Recycling(Gpu);

unsafe impl Allocator for Recycling {
    fn allocate(&self, bytes: usize) -> Option<Result<(u64, Box<dyn Any + Send>), String>> {
        let stream = &self.0.0;
        let Ok(mut memory) = (unsafe { stream.alloc::<u8>(bytes) }) else {
            return Some(Err("the cache is full".to_owned()));
        };
        let slow_kernel = self.0.block_stream();
        stream.memset_zeros(&mut memory).unwrap();
        std::thread::spawn(move || {
            double::wait_until("go on", 1);
            drop(slow_kernel);
        });
        let address = memory.device_ptr(stream).0;
        Some(Ok((address, Box::new(memory))))
    }
}

/// An allgather of bytes whose result comes from [`Recycling`].
fn gather(
    comm: &Communicator,
    gpu: &Gpu,
    values: &[u8],
) -> Result<Pending<Vec<Output>, CudaSlice<u8>>> {
    let input = gpu.store(values);
    let start = input.device_ptr(&gpu.0).0 as *mut u8;
    let stream =
        AllocatorStream { stream: gpu.0.clone(), allocator: Box::new(Recycling(gpu.clone())) };
    let location = Location::Device(Arc::new(stream));
    let tensor = unsafe { RawTensor::new(DType::U8, &[values.len()], start, location, false) };
    erased::submit(comm, Call::new("x", Kind::Allgather), [tensor].into(), input, false)
}

#[test]
fn results_are_launched_behind_a_batch_in_flight_and_the_nccl_thread_allocates_nothing() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let (own, other) = (comm.rank() as u8 + 1, Gpu::new(process_index()));
        comm.allreduce("warm-up", &mut gpu.store(&[0]), ReduceOp::Sum)?;
        let before = ["kernels", "library resources"].map(double::get);
        double::set("spin", 1);
        let _in_flight =
            comm.allreduce_async("first", other.store(&[0]), ReduceOp::Sum).wait_on_stream()?;
        let (result, expected) = if variant() == "known size" {
            let pending = comm.reducescatter_async("x", gpu.store(&[own; 4]), ReduceOp::Sum);
            (pending.wait_on_stream()?.into_inner(), vec![3, 3])
        } else {
            let outputs = gather(&comm, &gpu, &vec![own; own.into()])?.wait_on_stream()?;
            let Some(Output { storage: Some(Storage::Device(memory)), .. }) =
                outputs.into_iter().next()
            else {
                panic!("there is no result")
            };
            (*memory.downcast().unwrap(), vec![1, 2, 2])
        };
        assert_eq!(["kernels", "library resources"].map(double::get), before);
        double::set("spin", 0);
        // A kernel that ignored the allocator's slow kernel could run now, and would be overwritten.
        double::wait_until("nccl kernels ended", 2);
        comm.allreduce("both are here", &mut [0], ReduceOp::Sum)?;
        double::set("go on", 1);
        assert_eq!(Gpu::load(&result), expected);
        comm.barrier()
    });
    let Some(job) = job.on_double() else { return };
    ["known size", "allocator"].into_iter().for_each(|case| drop(job.variant(case).run_ok(2)));
}

#[test]
fn one_rank_that_is_out_of_gpu_memory_gives_the_same_clear_error_on_all() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let (case, mut input) = (variant(), gpu.store(&[1_u8; 1000]));
        if case != "fusion buffer" {
            comm.allreduce("warm-up", &mut input, ReduceOp::Max)?;
        }
        double::set("go on", 1);
        double::set(
            "largest allocation",
            [0, if case == "allocator" { 1000 } else { 100 }][comm.rank()],
        );
        let (error, phrase) = match &case[..] {
            "fusion buffer" => {
                (comm.allreduce("x", &mut input, ReduceOp::Sum), "RINGFUSE_FUSION_THRESHOLD")
            }
            "allgather" => (comm.allgather("x", &input).map(drop), "out of memory for 2000 bytes"),
            "allocator" => (gather(&comm, &gpu, &[1; 1000])?.wait().map(drop), "the cache is full"),
            _ => (
                comm.reducescatter("x", &input, ReduceOp::Sum).map(drop),
                "out of memory for 500 bytes",
            ),
        };
        let error = error.unwrap_err();
        assert_mentions(&error, &[phrase]);
        if case == "reducescatter" {
            // Its size is known at submission, so only the one call fails.
            comm.allreduce("next", &mut input, ReduceOp::Sum)?;
            assert_eq!(Gpu::load(&input), [2; 1000]);
        } else {
            assert_eq!(error.kind(), ErrorKind::Device);
            assert_mentions(&error, &["rank 1"]);
        }
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    for case in ["fusion buffer", "allgather", "allocator", "reducescatter"] {
        job.variant(case).run_ok(2);
    }
}
