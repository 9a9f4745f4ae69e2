//! What the library launches, allocates and frees, and when.

use std::any::Any;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use ringfuse::cuda::Foreign;
use ringfuse::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use ringfuse::{Communicator, Config, Pending, ReduceOp, cuda};
use support::model::Memory;

use crate::harness::{Gpu, Job, double, process_index, variant};

/// How much `work` adds to each of these counters of the double.
pub fn counter_increases<const N: usize>(names: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let before = names.map(double::get);
    work();
    std::array::from_fn(|index| double::get(names[index]) - before[index])
}

#[test]
fn a_batch_is_one_pack_one_call_and_one_unpack_and_allocates_nothing() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let mut small: Vec<_> = (1..=161).map(|len| gpu.store(&vec![1.0_f32; len])).collect();
        let mut large = [1 << 20, 2 << 20].map(|len| gpu.store(&vec![1.0_f32; len]));
        comm.allreduce("warm-up", &mut small[0], ReduceOp::Sum)?;
        let names = ["kernels", "nccl calls", "nccl kernels", "library resources"];
        let fused = counter_increases(names, || {
            comm.grouped_allreduce("x", &mut small, ReduceOp::Average).unwrap()
        });
        let direct = counter_increases(names, || {
            comm.grouped_allreduce("x", &mut large, ReduceOp::Sum).unwrap()
        });
        let gathered =
            counter_increases(names, || drop(comm.grouped_allgather("x", &small).unwrap()));
        assert_eq!((fused, direct), ([2, 1, 1, 0], [0, 2, 1, 0]));
        assert_eq!(gathered[1..3], [1, 1]);
        comm.close()?;
        assert_eq!(["communicators", "destroyed", "aborts"].map(double::get), [1, 1, 0]);
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}

#[test]
fn later_batches_fill_up_while_earlier_ones_are_in_flight() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(0), ringfuse::init()?);
        let submit =
            |name: u32| comm.allreduce_async(&name.to_string(), gpu.store(&[name]), ReduceOp::Sum);
        double::set("spin", 1);
        let in_flight = [submit(0).wait_on_stream()?, submit(1).wait_on_stream()?];
        let later: Vec<_> = (2..100).map(submit).collect();
        double::set("spin", 0);
        for (name, pending) in (2..).zip(later) {
            assert_eq!(Gpu::load(&pending.wait()?), [name]);
        }
        assert_eq!(in_flight.each_ref().map(Gpu::load), [[0], [1]]);
        // The engine may have taken only a part of the submissions when the first batches ended.
        assert!((3..=4).contains(&double::get("nccl kernels")));
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(1)));
}

#[test]
fn buffers_of_dropped_handles_are_freed_where_that_cannot_deadlock() {
    let job = Job::new(|| {
        double::set("no pools", 1);
        let (gpus, comms) = (Gpu::all(2), Config::new().fusion_threshold(0).init_devices(0..2)?);
        let store = |gpu: &Gpu| (0..50).map(|_| gpu.store(&[1; 64])).collect::<Vec<_>>();
        let buffers: Vec<Vec<CudaSlice<i32>>> = gpus.iter().map(store).collect();
        let alive = Arc::new(());
        for ((comm, buffers), gpu) in comms.iter().zip(buffers).zip(&gpus) {
            for buffer in buffers {
                let address = buffer.device_ptr(&gpu.0).0;
                let buffer = unsafe {
                    Foreign::<i32>::new(address, 64, gpu.0.clone(), (buffer, alive.clone()))
                };
                drop(comm.allreduce_async("x", buffer, ReduceOp::Sum));
            }
        }
        comms.iter().try_for_each(Communicator::close)?;
        assert_eq!((double::get("nccl calls"), Arc::strong_count(&alive)), (100, 1));
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}

/// Frees device memory, without a memory pool, while a batch has been launched on only the first of two
/// devices. If `is_guarded`, it does so inside `between_launches`.
pub fn free_in_mid_launch(is_guarded: bool) -> ringfuse::Result<()> {
    static HALF_LAUNCHED: Mutex<Option<Sender<()>>> = Mutex::new(None);
    extern "C" fn hook() {
        if HALF_LAUNCHED.lock().unwrap().take().is_some() {
            double::wait_until("go on", 1);
        }
    }
    double::set("no pools", 1);
    let (gpus, comms) = (Gpu::all(2), cuda::init(0..2)?);
    let (unrelated, (sender, half_launched)) = (gpus[0].store(&[0]), channel());
    *HALF_LAUNCHED.lock().unwrap() = Some(sender);
    double::set_hook(hook);
    let buffers = [0, 1].map(|index| gpus[index].store(&[1]));
    let submit =
        |(comm, buffer): (&Communicator, _)| comm.allreduce_async("x", buffer, ReduceOp::Sum);
    let pending: Vec<_> = comms.iter().zip(buffers).map(submit).collect();
    half_launched.recv().unwrap_err();
    if is_guarded {
        double::set("go on", 1);
        comms[0].between_launches(|| {
            assert_eq!(double::get("nccl kernels"), 2);
            drop(unrelated);
        });
    } else {
        double::set("deadlock timeout", 500);
        drop(unrelated);
    }
    pending
        .into_iter()
        .try_for_each(|pending| pending.wait().map(|sum| assert_eq!(Gpu::load(&sum), [2])))
}

#[test]
fn a_call_that_waits_for_the_device_is_safe_between_launches() {
    Job::new(|| free_in_mid_launch(true)).on_double().inspect(|job| drop(job.run_ok(1)));
}

/// Each case gives up device memory while a batch has been launched on only the first of two devices.
#[test]
fn memory_that_a_handle_does_not_return_is_freed_between_launches() {
    let job = Job::new(|| {
        extern "C" fn hook() {
            double::set("half launched", 1);
            double::wait_until("go on", 1);
        }
        double::set("no pools", 1);
        let (gpus, comms) = (Gpu::all(2), cuda::init(0..2)?);
        let [last, inputs] = [(); 2].map(|()| [0, 1].map(|rank| gpus[rank].store(&[1, 2])));
        let case = variant();
        type Ending = Box<dyn FnOnce() -> Option<Box<dyn Any>>>;
        fn ending<T: 'static, B: 'static>(pending: Pending<T, B>) -> Ending {
            Box::new(move || match &variant()[..] {
                "dropped" => None,
                "on stream" => Some(Box::new(pending.wait_on_stream().unwrap())),
                case => {
                    let result = pending.wait();
                    assert_eq!(result.is_err(), matches!(case, "mismatch" | "refused"));
                    Some(Box::new(result))
                }
            })
        }
        let submit = |(comm, input): (&Communicator, CudaSlice<i32>)| match &case[..] {
            "gather" => ending(comm.gather_async("x", input, 0)),
            "alltoall" => ending(comm.alltoall_async("x", input, None)),
            "reducescatter" => ending(comm.reducescatter_async("x", input, ReduceOp::Sum)),
            "grouped allgather" => ending(comm.grouped_allgather_async("x", vec![input])),
            "grouped reducescatter" => {
                ending(comm.grouped_reducescatter_async("x", vec![input], ReduceOp::Sum))
            }
            "mismatch" => ending(comm.broadcast_async("x", input, comm.rank())),
            "refused" => ending(comm.broadcast_async("x", input, 2)),
            _ => ending(comm.allgather_async("x", input)),
        };
        let endings: Vec<_> = comms.iter().zip(inputs).map(submit).collect();
        let barriers: Vec<_> = comms.iter().map(Communicator::barrier_async).collect();
        barriers.into_iter().try_for_each(Pending::wait)?;

        double::set_hook(hook);
        let sum = |(comm, it): (&Communicator, _)| comm.allreduce_async("y", it, ReduceOp::Sum);
        let sums: Vec<_> = comms.iter().zip(last).map(sum).collect();
        double::wait_until("half launched", 1);
        let frees = double::get("frees");
        let _results: Vec<_> = endings.into_iter().map(|end| end()).collect();
        assert_eq!(double::get("frees"), frees);
        double::set("go on", 1);
        let sums = sums.into_iter().map(Pending::wait).collect::<ringfuse::Result<Vec<_>>>()?;
        double::wait_until("frees", frees + if case == "dropped" { 4 } else { 2 });
        assert!(sums.iter().all(|sum| Gpu::load(sum) == [2, 4]));
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    for case in [
        "allgather",
        "gather",
        "alltoall",
        "reducescatter",
        "grouped allgather",
        "grouped reducescatter",
        "on stream",
        "dropped",
        "mismatch",
        "refused",
    ] {
        job.variant(case).run_ok(1);
    }
}

#[test]
fn ever_new_combinations_of_devices_keep_a_bounded_number_of_communicators() {
    let job = Job::new(|| {
        let (gpus, comm) = (Gpu::all(4), ringfuse::init()?);
        for combination in (0..64).chain([0, 63]) {
            let mut value = gpus[combination >> (2 * comm.rank()) & 3].store(&[combination as u32]);
            comm.allreduce("x", &mut value, ReduceOp::Sum)?;
            assert_eq!(Gpu::load(&value), [3 * combination as u32]);
        }
        assert_eq!(["communicators", "destroyed"].map(double::get), [65, 33]);
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(3)));
}
