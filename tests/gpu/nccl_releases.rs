//! The faults of particular NCCL releases that ringfuse must avoid. Each test runs as every release.

use std::time::Duration;

use ringfuse::{Communicator, ReduceOp};
use rustix::process::{Pid, Signal, getpid, kill_process};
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
            let groups = double::get("groups");
            double::set("spin in groups", 1);
            let pending = sum(&set);
            double::wait_until("groups", groups + 1);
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
fn a_call_that_waits_for_a_frozen_peer_inside_nccl_ends_with_an_error() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let pids = comm.allgather("pids", &[std::process::id()])?;
        let frozen = Pid::from_raw(pids.as_slice()[1] as i32).unwrap();
        let mut values = gpu.store(&[1, 2]);
        if variant() == "connection" {
            comm.allreduce("created", &mut values, ReduceOp::Sum)?;
        }
        let groups = double::get("groups");
        double::set("spin in groups", comm.rank() as u64);
        let pending = comm.alltoall_async("x", values, None);
        double::wait_until("groups", groups + 1);
        if comm.rank() == 1 {
            kill_process(getpid(), Signal::STOP).unwrap();
        }
        let error = pending.wait().unwrap_err();
        kill_process(frozen, Signal::KILL).unwrap();
        assert_mentions(error, &["rank 1", "unresponsive"]);
        assert_eq!(double::get("aborts"), 1);
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    for (version, place) in [(2_26_06, "creation"), (2_30_07, "creation"), (2_30_07, "connection")]
    {
        let job = job.as_release(version).variant(place).variable("RINGFUSE_PEER_TIMEOUT", "2s");
        let outcome = job.run(2).remove(0);
        assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    }
}

#[test]
fn a_release_that_can_hang_is_refused_on_all_ranks_with_the_remedy() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        if comm.rank() == 1 {
            double::set("nccl version", 2_22_03);
        }
        let error = comm.allreduce("x", &mut gpu.store(&[1]), ReduceOp::Sum).unwrap_err();
        assert_mentions(error, &["NCCL 2.22.3", "NCCL_RUNTIME_CONNECT=0"]);
        assert_eq!(double::get("communicators"), 0);
        comm.allreduce("on the host", &mut [1], ReduceOp::Sum)
    });
    job.on_double().inspect(|job| drop(job.as_release(2_30_07).run_ok(2)));
}

#[test]
fn a_release_whose_allreduce_can_corrupt_data_gives_right_sums() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let (own, large) = (comm.rank() as u32 + 1, 1 << 20);
        let mut group = [7, large, 100].map(|len| gpu.store(&vec![own; len]));
        comm.grouped_allreduce("staged and direct", &mut group, ReduceOp::Sum)?;
        assert!(group.iter().all(|sum| Gpu::load(sum) == vec![6; sum.len()]));
        let (input, mut output) = (gpu.store(&[f64::from(own); 5]), gpu.store(&[0.0; 5]));
        comm.allreduce_into("apart", &input, &mut output, ReduceOp::Average)?;
        assert_eq!([&input, &output].map(Gpu::load), [[f64::from(own); 5], [2.0; 5]]);
        if comm.rank() > 0 {
            let mut widened = gpu.store(&[u64::from(own) * 3; 5]);
            comm.allreduce("rank 0 has joined", &mut widened, ReduceOp::Average)?;
            assert_eq!(Gpu::load(&widened), [5; 5]);
        }
        comm.join().map(drop)
    });
    let Some(job) = job.on_double() else { return };
    assert!(job.as_release(2_18_01).run_ok(3).iter().all(|it| !it.stderr.contains("warning")));
}
