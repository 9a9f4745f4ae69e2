//! A lost peer or a failing device must always give an error, and never a wrong result.

use ringfuse::training::Checkpoint;
use ringfuse::{ErrorKind, ReduceOp};
use rustix::process::{Signal, getpid, kill_process};
use support::assert_mentions;
use support::model::Memory;

use crate::harness::{self, Gpu, Job, double, process_index, variant};

#[test]
fn a_peer_that_dies_while_kernels_spin_is_an_error_on_the_others() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let (killed, behaviour) = variant()
            .split_once(' ')
            .map(|(a, b)| (a.parse::<usize>().unwrap(), b.parse().unwrap()))
            .unwrap();
        if !harness::is_real() {
            double::set("dead peer", behaviour);
        }
        let [mut first, second] = [1.0_f32, 2.0].map(|value| gpu.store(&[value; 1000]));
        comm.allreduce("warm-up", &mut first, ReduceOp::Sum)?;
        let _never_ready = (comm.rank() == killed).then(|| gpu.block_stream());
        let first = comm.allreduce_async("first", first, ReduceOp::Sum);
        let _second = comm.allreduce_async("second", second, ReduceOp::Sum).wait_on_stream()?;
        let all_have_launched = comm.allreduce("launched", &mut [0], ReduceOp::Sum);
        if comm.rank() == killed {
            all_have_launched?;
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        for error in [first.wait().unwrap_err(), comm.barrier().unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            assert_mentions(error, &[&format!("rank {killed} (")]);
        }
        gpu.0.synchronize().unwrap();
        assert!(harness::is_real() || double::get("aborts") == 1);
        Ok(())
    });
    // The other ranks' kernels either keep spinning, or report an error, or end with wrong values.
    for behaviour in 0..harness::repetitions(3, 1) {
        for killed in [0, 2] {
            let outcomes = job.variant(&format!("{killed} {behaviour}")).run(3);
            for (rank, outcome) in outcomes.iter().enumerate() {
                assert_eq!(outcome.code, (rank != killed).then_some(0), "{}", outcome.stderr);
            }
        }
    }
}

#[test]
fn an_asynchronous_error_of_nccl_fails_every_handle_on_every_rank() {
    let job = Job::new(|| {
        double::set("nccl version", variant().parse().unwrap());
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        double::set("fault", (comm.rank() == 1).into());
        let on_host = comm.allreduce_async(&format!("only on {}", comm.rank()), [1], ReduceOp::Sum);
        let on_device = comm.allreduce_async("x", gpu.store(&[1; 10]), ReduceOp::Sum);
        let (error, buffer) = on_device.wait_or_recover().unwrap_err();
        assert_eq!((error.kind(), buffer.len()), (ErrorKind::Device, 10));
        assert_mentions(&error, &["on the GPU of rank 1", "allreduce \"x\"", "internal error"]);
        assert_eq!((on_host.wait(), comm.close()), (Err(error.clone()), Err(error)));
        assert_eq!(double::get("aborts"), 1);
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    for version in ["21800", "23007"] {
        job.variant(version).run_ok(3);
    }
}

#[test]
fn no_checkpoint_is_saved_before_the_operations_on_streams_have_succeeded() {
    let job = Job::new(|| {
        let (gpu, comm, folder) = (Gpu::new(0), ringfuse::init()?, tempfile::tempdir().unwrap());
        double::set("spin", 1);
        let _undefined =
            comm.allreduce_async("x", gpu.store(&[1]), ReduceOp::Sum).wait_on_stream()?;
        let error = Checkpoint::new().save(&comm, &folder).unwrap_err();
        assert_eq!(
            (error.kind(), folder.path().read_dir().unwrap().count()),
            (ErrorKind::Stalled, 0)
        );
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    job.variable("RINGFUSE_STALL_WARNING", "1s").variable("RINGFUSE_STALL_TIMEOUT", "3s").run_ok(1);
}

#[test]
fn a_kernel_that_never_ends_gives_a_warning_and_then_fails_the_job() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        double::set("spin", 1);
        let error = comm.allreduce("x", &mut gpu.store(&[1]), ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Stalled);
        assert_mentions(error, &["has not ended after", "NCCL_DEBUG"]);
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    let job =
        job.variable("RINGFUSE_STALL_WARNING", "200ms").variable("RINGFUSE_STALL_TIMEOUT", "3s");
    assert_mentions(
        &job.run_ok(1)[0].stderr,
        &["warning: on the GPU of rank 0", "allreduce \"x\""],
    );
}

#[test]
fn a_rank_that_exits_without_joining_fails_only_what_needs_it() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let pair = (comm.rank() < 2).then(|| comm.process_set([0, 1])).transpose()?;
        let mut value = gpu.store(&[1_u8]);
        comm.allreduce("x", &mut value, ReduceOp::Sum)?;
        if let Some(pair) = pair {
            let error = comm.allreduce("x", &mut value, ReduceOp::Sum).unwrap_err();
            assert_mentions(error, &["rank 2", "has exited", "join()"]);
            pair.allreduce("x", &mut value, ReduceOp::Sum)?;
            assert_eq!(Gpu::load(&value), [6]);
        }
        comm.close()
    })
    .run_ok(3);
}

#[test]
fn an_elastic_job_goes_on_with_new_communicators_after_two_kills() {
    let job = Job::new(|| {
        let (gpu, job) = (Gpu::new(process_index()), ringfuse::elastic::init()?);
        let die = || kill_process(getpid(), Signal::KILL).unwrap();
        let mut sums = Vec::new();
        let ran = job.run(&mut sums, |attempt, sums: &mut Vec<u32>| {
            let comm = attempt.communicator();
            while sums.len() < 4 {
                let dies = sums.len() == 2 && process_index() == 0;
                let own = gpu.store(&[1_u32; 1000]);
                let _never_ready = dies.then(|| gpu.block_stream());
                let sum = comm.allreduce_async("x", own, ReduceOp::Sum).wait_on_stream();
                let launched = comm.allreduce("launched", &mut [0], ReduceOp::Sum);
                if dies {
                    die();
                }
                let ended = launched.and_then(|()| comm.barrier());
                if ended.is_err() && process_index() == 1 {
                    die();
                }
                ended?;
                sums.push(Gpu::load(&sum?)[999]);
                attempt.commit(sums)?;
            }
            Ok(())
        });
        ran.unwrap();
        assert_eq!(sums, [4, 4, 2, 2]);
        assert!(harness::is_real() || double::get("aborts") == 1);
        Ok(())
    });
    for (rank, outcome) in job.run(4).iter().enumerate() {
        assert_eq!(outcome.code, (rank > 1).then_some(0), "{}", outcome.stderr);
    }
}

#[test]
fn a_lasting_system_error_of_nccl_ends_an_elastic_job_with_its_cause() {
    let job = Job::new(|| {
        let (gpu, job) = (Gpu::new(process_index()), ringfuse::elastic::init()?);
        // NCCL gives the same error for a peer that has died, so the first attempts are retried.
        double::set("full shm", 1);
        let mut attempts = 0;
        let ran = job.run(&mut (), |attempt, ()| {
            attempts += 1;
            assert!(attempts < 20, "the job retries forever");
            Ok(attempt.communicator().allreduce("x", &mut gpu.store(&[1]), ReduceOp::Sum)?)
        });
        assert_mentions(ran.unwrap_err(), &["system error", "shared memory segment"]);
        assert!(attempts > 1);
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}
