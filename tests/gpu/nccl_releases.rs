//! The faults of particular NCCL releases that ringfuse must avoid. Each test runs as every release.

use std::time::Duration;

use ringfuse::{Communicator, ReduceOp};
use support::assert_mentions;
use support::model::Memory;

use crate::harness::{Gpu, Job, RELEASES, double, process_index, variant};

#[test]
fn a_second_communicator_can_be_created_and_used_after_calls_on_the_first() {
    let job = Job::new(|| {
        let (gpu, world) = (Gpu::new(process_index()), ringfuse::init()?);
        let (set, rank) = (world.process_set(0..2)?, world.rank() as u8);
        for comm in [&world, &set, &world, &set] {
            // Before 2.23, only a group that connects to new peers runs in the background.
            let received = comm.alltoall("x", &gpu.store(&[rank; 2]), None)?;
            assert_eq!(Gpu::load(received.get_ref()), [0, 1]);
        }
        world.close()
    });
    let Some(job) = job.on_double() else { return };
    RELEASES.into_iter().for_each(|version| drop(job.as_release(version).run_ok(2)));
}

#[test]
fn all_communicators_are_aborted_whatever_the_second_one_is_doing() {
    let job = Job::new(|| {
        let (gpu, world) = (Gpu::new(0), ringfuse::init()?);
        let set = world.process_set([0])?;
        let sum = |comm: &Communicator| comm.allreduce_async("x", gpu.store(&[1]), ReduceOp::Sum);
        sum(&world).wait()?;
        let pending = if variant() == "being created" {
            let groups = double::get("background groups");
            double::set("spin in groups", 1);
            let pending = sum(&set);
            double::wait_until("background groups", groups + 1);
            pending
        } else {
            sum(&set).wait()?;
            double::set("spin", 1);
            let _spinning = sum(&world).wait_on_stream()?;
            double::set("spin in groups", (variant() == "launching").into());
            // With some releases the batch must not be launched now, so there is no launch to wait for.
            sum(&set).wait_timeout(Duration::from_millis(100)).unwrap_err()
        };
        world.abort("gave up");
        assert_mentions(pending.wait().unwrap_err(), &["gave up"]);
        assert_eq!(double::get("aborts"), 2);
        assert_eq!(double::get("nccl kernels ended"), double::get("nccl kernels"));
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    for state in ["being created", "launching", "launched"] {
        let job = job.variant(state);
        RELEASES.into_iter().for_each(|version| drop(job.as_release(version).run_ok(1)));
    }
}

#[test]
fn a_release_that_can_hang_or_corrupt_data_causes_one_warning() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(0), ringfuse::init()?);
        (0..2).try_for_each(|_| comm.allreduce("x", &mut gpu.store(&[1]), ReduceOp::Sum))
    });
    let Some(job) = job.on_double() else { return };
    for (job, remedy) in [
        (job.as_release(2_18_01), Some("2.18.3")),
        (
            job.as_release(2_22_03).variable("NCCL_RUNTIME_CONNECT", ""),
            Some("NCCL_RUNTIME_CONNECT=0"),
        ),
        (job.as_release(2_22_03), None),
        (job.as_release(2_25_01), None),
    ] {
        let stderr = job.run_ok(1).remove(0).stderr;
        assert_eq!(stderr.matches("warning").count(), remedy.iter().len(), "{stderr}");
        assert_mentions(stderr, remedy.as_slice());
    }
}
