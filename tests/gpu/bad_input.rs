//! Calls and settings that are refused before anything is launched, and the messages that they get.

use ringfuse::{Config, ErrorKind, ReduceOp, cuda};
use support::assert_mentions;
use support::model::Memory;
use support::skip::skip_for_hardware;

use crate::harness::{Gpu, Job, double, process_index, variant};

#[test]
fn misplaced_buffers_fail_on_all_ranks_and_the_next_call_works() {
    let job = Job::new(|| {
        let (gpus, comm) = (Gpu::all(2), cuda::init([0])?.remove(0));
        let is_wrong = comm.rank() == 1;

        let error = comm
            .allreduce("x", &mut gpus[usize::from(is_wrong)].store(&[1]), ReduceOp::Sum)
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_mentions(error, &["\"x\"", "on device 1, but this rank serves device 0"]);

        let mut group = [gpus[0].store(&[1]), gpus[usize::from(is_wrong)].store(&[1])];
        let error = comm.grouped_allreduce("x", &mut group, ReduceOp::Sum).unwrap_err();
        assert_mentions(error, &["on device 0 and on device 1"]);

        let error = match is_wrong {
            true => comm.allreduce("x", &mut [1], ReduceOp::Sum),
            false => comm.allreduce("x", &mut group[0], ReduceOp::Sum),
        };
        assert_mentions(
            error.unwrap_err(),
            &["rank 0 sent GPU memory but rank 1 sent host memory"],
        );
        assert_eq!(double::get("communicators") + double::get("kernels"), 0);

        comm.allreduce("x", &mut group[0], ReduceOp::Sum)?;
        assert_eq!(Gpu::load(&group[0]), [2]);
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}

#[test]
fn a_rank_without_nccl_fails_that_operation_on_all_and_host_tensors_still_work() {
    Job::new(|| {
        let gpu = Gpu::new(process_index());
        let config = [Config::new(), Config::new().nccl_library("/no/libnccl.so.2")];
        let comm = config[process_index()].init()?;
        let error = comm.allreduce("x", &mut gpu.store(&[1]), ReduceOp::Sum).unwrap_err();
        assert_mentions(error, &["/no/libnccl.so.2", "RINGFUSE_NCCL_LIBRARY"]);
        assert_eq!(comm.allreduce_async("x", [1], ReduceOp::Sum).wait()?, [2]);
        Ok(())
    })
    .run_ok(2);
}

#[test]
fn the_threads_of_launch_take_no_gpu_tensors() {
    let job = Job::new(|| {
        let body = |comm: ringfuse::Communicator| {
            comm.allreduce("x", &mut Gpu::new(0).store(&[1]), ReduceOp::Sum)
        };
        assert_mentions(ringfuse::launch(2, body).unwrap_err(), &["Use `cuda::init`"]);
        Ok(())
    });
    job.variable("RINGFUSE_RANK", "").variable("RINGFUSE_SIZE", "").run_ok(1);
}

#[test]
fn unusable_drivers_libraries_and_settings_give_plain_errors() {
    let job = Job::new(|| {
        let mut devices = vec![0, 1];
        match &variant()[..] {
            "old driver" => double::set("driver version", 11_040),
            "stub" => double::set("stub", 1),
            "old nccl" => double::set("nccl version", 2_17_01),
            "direct nccl" => double::set("nccl version", 2_21_05),
            "no such device" => devices.push(8),
            "no devices" => devices.clear(),
            _ => {}
        }
        cuda::init(devices).map(drop)
    });
    let Some(job) = job.on_double() else { return };
    let job = job.as_release(2_30_07);
    let plain = job.variant("");
    let mut cases = vec![
        (job.variant("old driver"), "CUDA 11.4, and 11.8 or later is needed"),
        (job.variant("stub"), "Remove the toolkit's `stubs` folder from LD_LIBRARY_PATH"),
        (job.variant("old nccl"), "NCCL 2.17.1, and 2.18.0 or later is needed"),
        (job.variant("direct nccl"), "set NCCL_P2P_DIRECT_DISABLE=1"),
        (job.variant("no such device"), "there is no device 8: this process sees 8"),
        (job.variant("no devices"), "needs 1 to 256 devices"),
        (plain.variable("RINGFUSE_NCCL_LIBRARY", "libm.so.6"), "ncclGetVersion"),
        (plain.variable("CUDA_LAUNCH_BLOCKING", "1"), "CUDA_LAUNCH_BLOCKING=1 deadlocks"),
        (plain.as_release(2_26_06).variable("NCCL_COMM_BLOCKING", "1"), "NCCL_COMM_BLOCKING=1"),
    ];
    if cuda::device_count().is_err() {
        cases.push((plain.variable("LD_LIBRARY_PATH", ""), "error: the NVIDIA driver"));
    } else {
        skip_for_hardware("the case of a missing driver needs a machine without one");
    }
    for (job, expected) in cases {
        let outcome = job.run(1).remove(0);
        assert_eq!(outcome.code, Some(1), "{}", outcome.stderr);
        assert_mentions(outcome.stderr, &[expected]);
    }
}

#[test]
fn one_ranks_call_that_mixes_kinds_of_memory_is_refused_on_all_ranks() {
    let job = Job::new(|| {
        let (gpus, comm) = (Gpu::all(2), ringfuse::init()?);
        let (input, mut output) = (gpus[0].store(&[1]), gpus[0].store(&[0]));
        let sum = ReduceOp::Sum;
        let errors = match comm.rank() {
            0 => [(); 3].map(|()| comm.allreduce_into("x", &input, &mut output, sum)),
            _ => [
                comm.allreduce_into("x", &input, &mut [0], sum),
                comm.allreduce_into("x", &[1], &mut output, sum),
                comm.allreduce_into("x", &input, &mut gpus[1].store(&[0]), sum),
            ],
        };
        let mixed = "mixes host memory with GPU memory";
        for (error, phrase) in errors.into_iter().zip([mixed, mixed, "device 0 and on device 1"]) {
            let error = error.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_mentions(error, &["\"x\"", phrase]);
        }
        assert_eq!(double::get("communicators") + double::get("kernels"), 0);

        comm.allreduce_into("x", &input, &mut output, sum)?;
        assert_eq!(Gpu::load(&output), [2]);
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}
