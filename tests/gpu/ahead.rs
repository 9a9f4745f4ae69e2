//! The host runs ahead of the other ranks and of its own GPU, and the checks still hold.

use std::time::Duration;

use ringfuse::cuda::cudarc::driver::CudaSlice;
use ringfuse::training::Checkpoint;
use ringfuse::{Communicator, Config, ErrorKind, ReduceOp, Result, UNNAMED, bf16, cuda};
use rustix::process::{Signal, getpid, kill_process};
use support::assert_mentions;
use support::model::{Memory, Value};

use crate::harness::{self, Gpu, Job, device, double, process_index, variant};
use crate::resources::counter_increases;

/// After so many uses, a call is launched ahead.
const RUNS: usize = 3;

fn reduce<T: Value>(
    comm: &Communicator,
    values: CudaSlice<T>,
    op: ReduceOp,
) -> Result<CudaSlice<T>> {
    comm.allreduce_async(UNNAMED, values, op).wait_on_stream()
}

fn learn<T: Value>(comm: &Communicator, gpu: &Gpu, values: &[T], op: ReduceOp) -> Result<()> {
    (0..RUNS).try_for_each(|_| reduce(comm, gpu.store(values), op).map(drop))?;
    comm.barrier()
}

/// Rank 0 runs `work` before any other rank gets to, so it hangs if that waits for them.
fn before_the_others<R>(comm: &Communicator, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let meet = || comm.allreduce("rank 0 has been", &mut [0], ReduceOp::Sum);
    if comm.rank() == 0 {
        let result = work()?;
        meet().map(|()| result)
    } else {
        meet().and_then(|()| work())
    }
}

#[test]
fn a_repeated_call_is_launched_by_its_caller_before_a_late_peer_has_made_it() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        learn(&comm, &gpu, &[1; 100], ReduceOp::Sum)?;
        let values = gpu.store(&[1; 100]);
        let sum = before_the_others(&comm, || {
            (0..10).try_fold(values, |it, _| reduce(&comm, it, ReduceOp::Sum))
        })?;
        assert_eq!(Gpu::load(&sum), [1024; 100]);
        comm.close()
    })
    .run_ok(2);
}

#[test]
fn a_repeated_call_changes_no_thread_and_makes_four_calls_of_cuda() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        // cudarc would add events of its own.
        unsafe { gpu.0.context().disable_event_tracking() };
        learn(&comm, &gpu, &[1.0_f32; 256], ReduceOp::Sum)?;
        let (values, mut sum) = (gpu.store(&[1.0_f32; 256]), None);
        let names = [
            "nccl kernels of other threads",
            "background groups",
            "waits of the host",
            "calls of other threads",
        ];
        let call = || sum = Some(reduce(&comm, values, ReduceOp::Sum));
        let counts = before_the_others(&comm, || Ok(counter_increases(names, call)))?;
        assert!(comm.rank() > 0 || counts == [1, 0, 0, 4], "{counts:?}");
        assert_eq!(Gpu::load(&sum.unwrap()?), [2.0; 256]);
        comm.close()
    });
    job.on_double().inspect(|job| drop(job.as_release(2_30_07).run_ok(2)));
}

#[test]
fn a_steady_step_of_288_gradients_makes_few_calls_and_never_waits_for_the_gpu() {
    let job = Job::new(|| {
        // The gradients of a transformer with 76 MB, and the sizes of buckets, all divided by 16.
        let layer =
            [49152, 192, 16384, 64, 65536, 256, 65536, 64, 64, 64, 64, 64].map(|len| len / 4);
        let (gpu, comm) =
            (Gpu::new(process_index()), Config::new().fusion_threshold(1 << 20).init()?);
        let mut gradients =
            Vec::from_iter(layer.repeat(24).into_iter().map(|len| gpu.store(&vec![1.0_f32; len])));
        let mut step = || {
            let submit = |(name, it): (usize, _)| {
                comm.allreduce_async(&name.to_string(), it, ReduceOp::Average)
            };
            let pending = Vec::from_iter(gradients.drain(..).enumerate().map(submit));
            gradients.extend(pending.into_iter().map(|it| it.wait_on_stream().unwrap()));
        };
        while comm.stats().planned() == 0 {
            step();
            comm.barrier()?;
        }
        let slow_kernel = gpu.block_stream();
        let [groups, waits] = counter_increases(["groups", "waits of the host"], step);
        drop(slow_kernel);
        assert!(groups <= 8 && waits == 0, "{groups} groups and {waits} waits");
        assert!(gradients.iter().all(|it| Gpu::load(it) == vec![1.0; it.len()]));
        comm.close()
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}

#[test]
fn the_host_stops_far_short_of_a_full_queue_of_launches() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(0), ringfuse::init()?);
        learn(&comm, &gpu, &[1], ReduceOp::Sum)?;
        double::set("spin", 1);
        let values = gpu.store(&[1]);
        let sum = std::thread::scope(|scope| {
            let calls = scope
                .spawn(|| (0..1500).try_fold(values, |it, _| reduce(&comm, it, ReduceOp::Sum)));
            double::wait_until("nccl kernels", 250);
            std::thread::sleep(Duration::from_millis(300));
            assert!(double::get("nccl kernels") < 300);
            double::set("spin", 0);
            calls.join().unwrap()
        });
        assert_eq!(Gpu::load(&sum?), [1]);
        comm.close()
    });
    job.on_double().inspect(|job| drop(job.run_ok(1)));
}

#[test]
fn a_mismatch_after_the_launch_fails_the_job_with_both_values_and_saves_nothing() {
    Job::new(|| {
        let (gpu, comm, folder) =
            (Gpu::new(process_index()), ringfuse::init()?, tempfile::tempdir().unwrap());
        learn(&comm, &gpu, &[1; 100], ReduceOp::Sum)?;
        let values = gpu.store(&vec![1; 100 + comm.rank()]);
        let _undefined = before_the_others(&comm, || reduce(&comm, values, ReduceOp::Sum));
        let error = Checkpoint::new().save(&comm, &folder).unwrap_err();
        assert_eq!(
            (error.kind(), folder.path().read_dir().unwrap().count()),
            (ErrorKind::Mismatch, 0)
        );
        assert_mentions(error, &["i32[100]", "i32[101]", "has launched the call already"]);
        gpu.0.synchronize().unwrap();
        Ok(())
    })
    .run_ok(2);
}

#[test]
fn a_rank_that_changes_its_gpu_after_the_launch_fails_the_job() {
    let job = Job::new(|| {
        let (gpus, comm) = (Gpu::all(2), ringfuse::init()?);
        learn(&comm, &gpus[0], &[1], ReduceOp::Sum)?;
        let values = gpus[comm.rank()].store(&[1]);
        let sum = before_the_others(&comm, || reduce(&comm, values, ReduceOp::Sum));
        let error = sum.and_then(|_| comm.barrier()).unwrap_err();
        assert_mentions(error, &["has changed its GPU", "RINGFUSE_PLANS=off"]);
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}

#[test]
fn a_rank_that_has_joined_stands_in_for_calls_that_were_launched_without_it() {
    fn epoch<T: Value>(
        comm: &Communicator,
        gpu: &Gpu,
        op: ReduceOp,
        [own, expected]: [T; 2],
    ) -> Result<()> {
        learn(comm, gpu, &[own; 1001], op)?;
        let inputs = [(); 3].map(|()| gpu.store(&[own; 1001]));
        let calls = || {
            inputs.into_iter().filter(|_| comm.rank() < 2).map(|it| reduce(comm, it, op)).collect()
        };
        let results: Vec<_> = before_the_others(comm, calls)?;
        comm.join()?;
        assert!(results.iter().all(|it| Gpu::load(it) == [expected; 1001]), "{op:?}");
        Ok(())
    }
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        epoch(&comm, &gpu, ReduceOp::Sum, [3.0_f32, 6.0])?;
        epoch(&comm, &gpu, ReduceOp::Product, [3_i64, 9])?;
        epoch(&comm, &gpu, ReduceOp::Min, [3.0_f32, 3.0])?;
        epoch(&comm, &gpu, ReduceOp::Average, [3.0, 2.0].map(bf16::from_f32))?;
        comm.close()
    })
    .run_ok(3);
}

#[test]
fn no_later_batch_and_no_end_of_a_communicator_overtakes_a_launch() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let set = comm.process_set(0..2)?;
        set.allreduce("created", &mut gpu.store(&[1]), ReduceOp::Sum)?;
        learn(&comm, &gpu, &[1], ReduceOp::Sum)?;
        let [first, second] = [1, 10].map(|value| gpu.store(&[value]));
        let on_set = move || {
            (variant() == "batch").then(move || set.allreduce_async("later", second, ReduceOp::Sum))
        };
        let meet = || comm.allreduce("meet", &mut [0], ReduceOp::Sum);
        // Rank 1 makes the later call, or drops the set, well before it makes the one that rank 0 has launched.
        let (sum, later) = if comm.rank() == 0 {
            let sum = reduce(&comm, first, ReduceOp::Sum)?;
            let met = comm.allreduce_async("meet", [0], ReduceOp::Sum);
            let later = on_set();
            met.wait().map(|_| (sum, later))?
        } else {
            let later = meet().map(|()| on_set())?;
            std::thread::sleep(Duration::from_millis(100));
            (reduce(&comm, first, ReduceOp::Sum)?, later)
        };
        assert_eq!(Gpu::load(&sum), [2]);
        later.into_iter().for_each(|it| assert_eq!(Gpu::load(&it.wait().unwrap()), [20]));
        comm.close()
    });
    for case in ["batch", "end"] {
        job.variant(case).run_ok(2);
    }
}

#[test]
fn the_ranks_of_a_process_are_launched_ahead_in_one_group() {
    let job = Job::new(|| {
        let (gpus, comms) = (Gpu::all(2), cuda::init((0..2).map(device))?);
        let sum = |inputs: [CudaSlice<i32>; 2]| {
            let submit =
                |(comm, it): (&Communicator, _)| comm.allreduce_async(UNNAMED, it, ReduceOp::Sum);
            let pending = Vec::from_iter(comms.iter().zip(inputs).map(submit));
            pending.into_iter().map(|it| it.wait_on_stream()).collect::<Result<Vec<_>>>()
        };
        let meet = || {
            let pending = Vec::from_iter(
                comms.iter().map(|it| it.allreduce_async("meet", [0], ReduceOp::Sum)),
            );
            pending.into_iter().try_for_each(|it| it.wait().map(drop))
        };
        let inputs = || [0, 1].map(|rank| gpus[rank].store(&[1; 10]));
        for _ in 0..RUNS {
            sum(inputs())?;
        }
        let last = inputs();
        let sums = match process_index() {
            0 => sum(last).and_then(|sums| meet().map(|()| sums)),
            _ => meet().and_then(|()| sum(last)),
        };
        assert!(sums?.iter().all(|sum| Gpu::load(sum) == [4; 10]));
        comms.iter().try_for_each(Communicator::close)
    });
    job.with_local_ranks(2).inspect(|job| drop(job.run_ok(2)));
}

#[test]
fn a_rank_does_not_go_ahead_where_that_would_hold_up_another_rank_of_its_process() {
    let job = Job::new(|| {
        let count = 2 - process_index();
        let (gpus, comms) = (Gpu::all(count), cuda::init((0..count).map(device))?);
        let sum = |set: &Communicator, gpu: &Gpu| {
            assert_eq!(Gpu::load(&reduce(set, gpu.store(&[1]), ReduceOp::Sum).unwrap()), [2])
        };
        // Rank 2 serves rank 1 first, which is always later than rank 0.
        let run = |comm: &Communicator, gpu: &Gpu| {
            let peers = if comm.rank() == 2 { vec![1, 0] } else { vec![comm.rank()] };
            let sets =
                Vec::from_iter(peers.into_iter().map(|peer| comm.process_set([peer, 2]).unwrap()));
            for _ in 0..2 * RUNS {
                std::thread::sleep(Duration::from_millis(if comm.rank() == 1 { 50 } else { 0 }));
                sets.iter().for_each(|set| sum(set, gpu));
            }
            comm.barrier().unwrap();
        };
        std::thread::scope(|scope| {
            comms.iter().zip(&gpus).for_each(|(comm, gpu)| drop(scope.spawn(|| run(comm, gpu))))
        });
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}

#[test]
fn a_peer_that_dies_before_it_makes_a_launched_call_is_an_error() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        learn(&comm, &gpu, &[1], ReduceOp::Sum)?;
        let values = gpu.store(&[1]);
        let call = || {
            if comm.rank() == 1 {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            (0..20).try_fold(values, |it, _| reduce(&comm, it, ReduceOp::Sum))
        };
        let error = before_the_others(&comm, call).and_then(|_| comm.barrier()).unwrap_err();
        assert_mentions(error, &["rank 1 ("]);
        gpu.0.synchronize().unwrap();
        assert!(harness::is_real() || double::get("aborts") == 1);
        Ok(())
    });
    let outcome = job.run(2).remove(0);
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
}

#[test]
fn without_plans_a_mismatch_of_a_repeated_call_fails_only_that_call() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), Config::new().plans(false).init()?);
        learn(&comm, &gpu, &[1], ReduceOp::Sum)?;
        let error = reduce(&comm, gpu.store(&vec![1; 1 + comm.rank()]), ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_eq!(Gpu::load(&reduce(&comm, gpu.store(&[1]), ReduceOp::Sum)?), [2]);
        comm.close()
    })
    .run_ok(2);
}
