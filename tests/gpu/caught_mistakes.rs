//! Makes mistakes on purpose, and checks that the double catches them. Without these tests, the others
//! could pass merely because the double is too lenient.

use std::ptr::null_mut;

use nccl_sys::*;
use ringfuse::ReduceOp;
use ringfuse::cuda::cudarc::driver::sys::CUstreamCaptureMode;
use ringfuse::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use support::assert_mentions;
use support::model::Memory;

use crate::harness::{self, Gpu, Job, double, variant};
use crate::resources::free_in_mid_launch;
use crate::scenarios::sum_of_a_late_input;

/// Calls NCCL directly, without ringfuse, for two devices from one thread.
struct BareNccl {
    nccl: Library,
    gpus: Vec<Gpu>,
}

impl BareNccl {
    fn new() -> Self {
        Self { nccl: harness::nccl(), gpus: Gpu::all(2) }
    }

    fn group(&self, is_grouped: bool, each: impl FnMut(usize)) {
        if is_grouped {
            unsafe { (self.nccl.ncclGroupStart)() };
        } else {
            double::set("deadlock timeout", 500);
        }
        (0..2).for_each(each);
        if is_grouped {
            assert_eq!(unsafe { (self.nccl.ncclGroupEnd)() }, ncclSuccess);
        }
    }

    fn communicators(&self, is_grouped: bool) -> [ncclComm_t; 2] {
        let (mut id, mut comms) = (ncclUniqueId { internal: [0; _] }, [null_mut(); 2]);
        unsafe { (self.nccl.ncclGetUniqueId)(&mut id) };
        self.group(is_grouped, |rank| {
            self.gpus[rank].0.context().bind_to_thread().unwrap();
            let config = &mut ncclConfig_t::default();
            unsafe {
                (self.nccl.ncclCommInitRankConfig)(&mut comms[rank], 2, id, rank as i32, config)
            };
        });
        comms
    }

    fn sum(&self, comm: ncclComm_t, buffer: &CudaSlice<i32>) {
        let (at, stream) =
            (buffer.device_ptr(buffer.stream()).0 as *mut _, buffer.stream().cu_stream());
        unsafe { (self.nccl.ncclAllReduce)(at, at, 1, ncclInt32, ncclSum, comm, stream.cast()) };
    }
}

#[test]
fn mistakes_with_bare_nccl_are_caught() {
    let job = Job::new(|| {
        let (bare, mistake) = (BareNccl::new(), variant());
        let buffers = [0, 1].map(|rank| bare.gpus[rank].store(&[1]));
        let [a, b] = [(); 2].map(|()| bare.communicators(mistake != "ungrouped init"));
        for comms in [a, b] {
            bare.group(mistake != "ungrouped first launch", |rank| {
                bare.sum(comms[rank], &buffers[rank])
            });
        }
        assert_eq!(buffers.each_ref().map(Gpu::load), [[4]; 2]);
        double::set("strict", (mistake == "ungrouped launch").into());
        bare.group(mistake == "none", |rank| match &mistake[..] {
            "opposite orders" => [[a, b], [b, a]][rank]
                .iter()
                .for_each(|comms| bare.sum(comms[rank], &buffers[rank])),
            "wrong device" => bare.sum(a[rank], &buffers[0]),
            "waiting in between" => {
                bare.sum(a[rank], &buffers[rank]);
                bare.gpus[rank].0.synchronize().unwrap();
            }
            _ => bare.sum(a[rank], &buffers[rank]),
        });
        assert_eq!(buffers.each_ref().map(Gpu::load), [[8]; 2]);
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    job.variant("none").run_ok(1);
    for (mistake, expected) in [
        ("ungrouped init", "deadlock: a call of NCCL waits on the host"),
        ("ungrouped first launch", "deadlock: a call of NCCL waits on the host"),
        ("ungrouped launch", "deadlock: a call of NCCL waits on the host"),
        ("opposite orders", "deadlock"),
        ("waiting in between", "deadlock"),
        ("wrong device", "another device"),
    ] {
        let outcome = job.variant(mistake).run(1).remove(0);
        assert_eq!(outcome.code, Some(double::VIOLATION), "{mistake}: {}", outcome.stderr);
        assert_mentions(outcome.stderr, &[expected]);
    }
}

#[test]
fn a_missing_wait_for_an_event_gives_a_wrong_result() {
    let job = Job::new(|| {
        let sum = sum_of_a_late_input(
            || double::set("ignore waits", 1),
            || double::wait_until("nccl kernels ended", 2),
        );
        assert_ne!(sum?, [42; 100]);
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}

#[test]
fn an_unguarded_free_in_mid_launch_is_a_deadlock() {
    let Some(job) = Job::new(|| free_in_mid_launch(false)).on_double() else { return };
    let outcome = job.run(1).remove(0);
    assert_eq!(outcome.code, Some(double::VIOLATION));
    // The free and the kernel both wait, and the double reports the one whose time runs out first.
    let reports = ["deadlock: cuMemFree waits for a kernel", "deadlock: a kernel waits for those"];
    assert!(reports.iter().any(|it| outcome.stderr.contains(it)), "{}", outcome.stderr);
}

#[test]
fn what_has_hung_or_failed_on_a_real_card_is_caught() {
    let job = Job::new(|| {
        let (bare, mistake) = (BareNccl::new(), variant());
        let (gpu, buffers) = (&bare.gpus[0], [0, 1].map(|rank| bare.gpus[rank].store(&[1])));
        if mistake == "first call behind a busy stream" {
            let mut on_idle_stream = Gpu::new(0).store(&[1]);
            let _slow_kernel = gpu.block_stream();
            double::set("deadlock timeout", 500);
            return ringfuse::init()?.allreduce("x", &mut on_idle_stream, ReduceOp::Sum);
        }
        let comms = bare.communicators(true);
        let sum = || bare.group(true, |rank| bare.sum(comms[rank], &buffers[rank]));
        sum();
        if mistake == "full queue" {
            double::set("spin", 1);
            (0..1024).for_each(|_| sum());
        } else {
            let earlier = gpu.0.record_event(None).unwrap();
            gpu.0.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
            std::thread::spawn(move || earlier.is_complete()).join().unwrap();
        }
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    for (mistake, expected) in [
        ("first call behind a busy stream", "cuModuleLoadData waits for a stream"),
        ("full queue", "the queue of launches is full"),
        ("query during a capture", "cuEventQuery breaks the capture"),
    ] {
        let outcome = job.variant(mistake).run(1).remove(0);
        assert_eq!(outcome.code, Some(double::VIOLATION), "{mistake}: {}", outcome.stderr);
        assert_mentions(outcome.stderr, &[expected]);
    }
}
