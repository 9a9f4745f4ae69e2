//! Runs the pack and unpack kernels by themselves, on ResNet-50's tensors. The test only prints their
//! times. `scripts/gpu-check` shows those times, and on a real GPU checks that they are good enough.

use std::ffi::CString;

use ringfuse::cuda::cudarc::driver::{CudaSlice, DevicePtr, result, sys};
use ringfuse::cuda::kernel_args::{Conversion, Format, KernelLaunch, PTX, Pass, THREADS};
use support::model::Memory;

use crate::harness::{Gpu, Job, repetitions};

/// The median time in milliseconds that the stream needs for the work that `enqueue` queues.
fn time(gpu: &Gpu, mut enqueue: impl FnMut()) -> f32 {
    let mark = || gpu.0.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT)).unwrap();
    let sample = |_| {
        // The stream is blocked meanwhile, so that the time for launching does not count.
        let held = gpu.block_stream();
        let start = mark();
        enqueue();
        let end = mark();
        drop(held);
        start.elapsed_ms(&end).unwrap()
    };
    let mut samples: Vec<f32> = (0..repetitions(1, 21)).map(sample).collect();
    samples.sort_by(f32::total_cmp);
    samples[samples.len() / 2]
}

fn time_pass(gpu: &Gpu, pass: &Pass) -> f32 {
    let module = unsafe { result::module::load_data(PTX.as_ptr().cast()) }.unwrap();
    let name = CString::new(pass.launches().next().unwrap().kernel).unwrap();
    let function = unsafe { result::module::get_function(module, name) }.unwrap();
    time(gpu, || {
        for KernelLaunch { blocks, mut args, .. } in pass.launches() {
            let (stream, parameters) = (gpu.0.cu_stream(), &mut [(&raw mut args).cast()]);
            unsafe {
                result::launch_kernel(
                    function,
                    (blocks, 1, 1),
                    (THREADS, 1, 1),
                    0,
                    stream,
                    parameters,
                )
            }
            .unwrap();
        }
    })
}

#[test]
fn pack_and_unpack_are_exact_and_are_timed_against_a_copy() {
    let outcomes = Job::new(|| {
        let gpu = Gpu::new(0);
        let lengths = include_str!("../../benches/workloads/resnet50.txt").lines();
        let values =
            |len: &str| (0..len.parse().unwrap()).map(|at: u32| (at % 251) as f32).collect();
        let originals: Vec<Vec<f32>> = lengths.map(values).collect();
        let tensors: Vec<_> = originals.iter().map(|values| gpu.store(values)).collect();
        let padded = |tensor: &CudaSlice<f32>| tensor.len().next_multiple_of(16);
        let [buffer, mut other] =
            [(); 2].map(|()| gpu.0.alloc_zeros::<f32>(tensors.iter().map(padded).sum()).unwrap());

        let copy = Conversion::copy(Format::F32);
        let (mut pack, mut unpack) =
            (Pass::new(copy), Pass::new(Conversion { factor: 0.5, ..copy }));
        let mut staged = buffer.device_ptr(&gpu.0).0;
        for tensor in &tensors {
            pack.add(tensor.device_ptr(&gpu.0).0, staged, tensor.len());
            unpack.add(staged, tensor.device_ptr(&gpu.0).0, tensor.len());
            staged += 4 * padded(tensor) as u64;
        }
        let times = [("pack", time_pass(&gpu, &pack)), ("unpack", time_pass(&gpu, &unpack))];
        let copy = time(&gpu, || gpu.0.memcpy_dtod(&buffer, &mut other).unwrap());
        for (tensor, original) in tensors.iter().zip(&originals) {
            assert!(Gpu::load(tensor).into_iter().eq(original.iter().map(|value| value / 2.0)));
        }
        for (name, time) in times {
            println!("kernel {name} {:.0} {:.0}", time * 1e3, 100.0 * copy / time);
        }
        Ok(())
    })
    .run_ok(1);
    print!("{}", outcomes[0].stdout);
}
