//! What is refused before anything is launched, and in which words.

use ringfuse::{Config, ErrorKind, ReduceOp, cuda};

use crate::model::Memory;
use crate::rig::{Gpu, Job, double, process, variant};
use crate::support::assert_mentions;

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
    job.on_double().inspect(|job| drop(job.pass(2)));
}

#[test]
fn a_rank_without_nccl_fails_that_operation_on_all_and_keeps_the_host() {
    Job::new(|| {
        let gpu = Gpu::new(process());
        let config = [Config::new(), Config::new().nccl_library("/no/libnccl.so.2")];
        let comm = config[process()].init()?;
        let error = comm.allreduce("x", &mut gpu.store(&[1]), ReduceOp::Sum).unwrap_err();
        assert_mentions(error, &["/no/libnccl.so.2", "RINGFUSE_NCCL_LIBRARY"]);
        assert_eq!(comm.allreduce_async("x", [1], ReduceOp::Sum).wait()?, [2]);
        Ok(())
    })
    .pass(2);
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
    job.variable("RINGFUSE_RANK", "").variable("RINGFUSE_SIZE", "").pass(1);
}

#[test]
fn what_keeps_devices_from_starting_is_a_plain_error() {
    let job = Job::new(|| {
        let mut devices = vec![0, 1];
        match &variant()[..] {
            "old driver" => double::set("driver version", 11_040),
            "old nccl" => double::set("nccl version", 2_17_01),
            "direct nccl" => double::set("nccl version", 2_22_03),
            "no such device" => devices.push(8),
            "no devices" => devices.clear(),
            _ => {}
        }
        cuda::init(devices).map(drop)
    });
    let Some(job) = job.on_double() else { return };
    let plain = job.variant("");
    let mut cases = vec![
        (job.variant("old driver"), "CUDA 11.4, and 11.8 or later is needed"),
        (job.variant("old nccl"), "NCCL 2.17.1, and 2.18.0 or later is needed"),
        (job.variant("direct nccl"), "set NCCL_P2P_DIRECT_DISABLE=1"),
        (job.variant("no such device"), "there is no device 8: this process sees 8"),
        (job.variant("no devices"), "needs 1 to 256 devices"),
        (plain.variable("RINGFUSE_NCCL_LIBRARY", "libm.so.6"), "ncclGetVersion"),
        (plain.variable("CUDA_LAUNCH_BLOCKING", "1"), "CUDA_LAUNCH_BLOCKING=1 deadlocks"),
        (plain.variable("NCCL_COMM_BLOCKING", "1"), "NCCL_COMM_BLOCKING=1"),
    ];
    if cuda::device_count().is_err() {
        cases.push((plain.variable("LD_LIBRARY_PATH", ""), "error: the NVIDIA driver"));
    }
    for (job, expected) in cases {
        let outcome = job.run(1).remove(0);
        assert_eq!(outcome.code, Some(1), "{}", outcome.stderr);
        assert_mentions(outcome.stderr, &[expected]);
    }
}
