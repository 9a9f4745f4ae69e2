//! Lost peers and failing devices: always an error, and never garbage.

use ringfuse::{ErrorKind, ReduceOp};
use rustix::process::{Signal, getpid, kill_process};

use crate::model::Memory;
use crate::rig::{self, Gpu, Job, double, process, variant};
use crate::support::assert_mentions;

#[test]
fn a_peer_that_dies_while_kernels_spin_is_an_error_on_the_others() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process()), ringfuse::init()?);
        let (victim, behaviour) = variant()
            .split_once(' ')
            .map(|(a, b)| (a.parse::<usize>().unwrap(), b.parse().unwrap()))
            .unwrap();
        if !rig::is_real() {
            double::set("dead peer", behaviour);
        }
        let [mut first, second] = [1.0_f32, 2.0].map(|value| gpu.store(&[value; 1000]));
        comm.allreduce("warm-up", &mut first, ReduceOp::Sum)?;
        let _never_ready = (comm.rank() == victim).then(|| gpu.block());
        let first = comm.allreduce_async("first", first, ReduceOp::Sum);
        let _second = comm.allreduce_async("second", second, ReduceOp::Sum).wait_on_stream()?;
        let all_have_launched = comm.allreduce("launched", &mut [0], ReduceOp::Sum);
        if comm.rank() == victim {
            all_have_launched?;
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        for error in [first.wait().unwrap_err(), comm.barrier().unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            assert_mentions(error, &[&format!("rank {victim} (")]);
        }
        gpu.0.synchronize().unwrap();
        assert!(rig::is_real() || double::get("aborts") == 1);
        Ok(())
    });
    // The kernels of the others spin on, report an error, or end on garbage.
    for behaviour in 0..rig::amount(3, 1) {
        for victim in [0, 2] {
            let outcomes = job.variant(&format!("{victim} {behaviour}")).run(3);
            for (rank, outcome) in outcomes.iter().enumerate() {
                assert_eq!(outcome.code, (rank != victim).then_some(0), "{}", outcome.stderr);
            }
        }
    }
}

#[test]
fn an_asynchronous_error_of_nccl_fails_every_handle_on_every_rank() {
    let job = Job::new(|| {
        double::set("nccl version", variant().parse().unwrap());
        let (gpu, comm) = (Gpu::new(process()), ringfuse::init()?);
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
        job.variant(version).pass(3);
    }
}

#[test]
fn a_kernel_that_never_ends_is_warned_of_and_then_fails_the_job() {
    let job = Job::new(|| {
        let (gpu, comm) = (Gpu::new(process()), ringfuse::init()?);
        double::set("spin", 1);
        let error = comm.allreduce("x", &mut gpu.store(&[1]), ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Stalled);
        assert_mentions(error, &["has not ended after", "NCCL_DEBUG"]);
        Ok(())
    });
    let Some(job) = job.on_double() else { return };
    let job =
        job.variable("RINGFUSE_STALL_WARNING", "200ms").variable("RINGFUSE_STALL_TIMEOUT", "3s");
    assert_mentions(&job.pass(1)[0].stderr, &["warning: on the GPU of rank 0", "allreduce \"x\""]);
}

#[test]
fn a_rank_that_exits_without_joining_fails_only_what_needs_it() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process()), ringfuse::init()?);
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
    .pass(3);
}

#[test]
fn an_elastic_job_goes_on_with_new_communicators_after_two_kills() {
    let job = Job::new(|| {
        let (gpu, job) = (Gpu::new(process()), ringfuse::elastic::init()?);
        let die = || kill_process(getpid(), Signal::KILL).unwrap();
        let mut sums = Vec::new();
        let ran = job.run(&mut sums, |attempt, sums: &mut Vec<u32>| {
            let comm = attempt.communicator();
            while sums.len() < 4 {
                let dies = sums.len() == 2 && process() == 0;
                let own = gpu.store(&[1_u32; 1000]);
                let _never_ready = dies.then(|| gpu.block());
                let sum = comm.allreduce_async("x", own, ReduceOp::Sum).wait_on_stream();
                let launched = comm.allreduce("launched", &mut [0], ReduceOp::Sum);
                if dies {
                    die();
                }
                let ended = launched.and_then(|()| comm.barrier());
                if ended.is_err() && process() == 1 {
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
        assert!(rig::is_real() || double::get("aborts") == 1);
        Ok(())
    });
    for (rank, outcome) in job.run(4).iter().enumerate() {
        assert_eq!(outcome.code, (rank > 1).then_some(0), "{}", outcome.stderr);
    }
}
