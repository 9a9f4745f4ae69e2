//! Calls that are captured in CUDA graphs.

use ringfuse::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ringfuse::cuda::cudarc::driver::{CudaGraph, CudaSlice};
use ringfuse::cuda::{LocalEnd, order_streams};
use ringfuse::{Communicator, ErrorKind, ReduceOp, Result, UNNAMED};
use rustix::process::{Signal, getpid, kill_process};
use support::assert_mentions;
use support::model::Memory;

use crate::harness::{Gpu, Job, process_index};

/// Makes the NCCL communicator and its connections, which cannot be done during a capture.
fn start() -> Result<(Gpu, Communicator)> {
    let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
    // cudarc would make the capture wait for events from before it.
    unsafe { gpu.0.context().disable_event_tracking() };
    comm.allreduce("warm-up", &mut gpu.store(&[1]), ReduceOp::Sum)?;
    comm.alltoall("warm-up", &gpu.store(&vec![1; comm.size()]), None)?;
    Ok((gpu, comm))
}

fn capture<R>(gpu: &Gpu, calls: impl FnOnce() -> R) -> (CudaGraph, R) {
    gpu.0.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let result = calls();
    (gpu.0.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap(), result)
}

fn fill(gpu: &Gpu, buffer: &mut CudaSlice<f32>, value: f32) {
    gpu.0.memcpy_htod(&vec![value; buffer.len()], buffer).unwrap();
}

#[test]
fn each_replay_runs_the_captured_calls_again_and_the_job_closes_while_the_graph_lives() {
    Job::new(|| {
        let (gpu, comm) = start()?;
        let (rank, store) = (comm.rank(), |len| gpu.store(&vec![0.0_f32; len]));
        let (mut direct, mut staged, mut gathered, mut received) =
            (store(100), [store(3), store(5)], None, store(3));
        let (graph, sum) = capture(&gpu, || {
            comm.grouped_allreduce("staged", &mut staged, ReduceOp::Max)?;
            gathered = Some(comm.allgather("gathered", &staged[0])?);
            match rank {
                0 => comm.send(&staged[0], 1, 0)?,
                _ => drop(comm.receive(&mut received, Some(0), 0)?),
            }
            comm.allreduce_async(UNNAMED, direct, ReduceOp::Average).wait_on_stream()
        });
        direct = sum?;
        let gathered = gathered.unwrap();
        for turn in [1.0, 2.0, 3.0] {
            let own = turn + 2.0 * rank as f32;
            [&mut direct].into_iter().chain(&mut staged).for_each(|it| fill(&gpu, it, own));
            graph.launch().unwrap();
            let mut eager = [gpu.store(&[1; 3]), gpu.store(&[2; 5])];
            comm.grouped_allreduce("between replays", &mut eager, ReduceOp::Sum)?;
            assert_eq!(
                (Gpu::load(&direct), Gpu::load(&eager[1])),
                (vec![turn + 1.0; 100], vec![4; 5])
            );
            assert_eq!(
                (Gpu::load(&staged[1]), Gpu::load(gathered.get_ref())),
                (vec![turn + 2.0; 5], vec![turn + 2.0; 6])
            );
            assert!(rank == 0 || Gpu::load(&received) == [turn + 2.0; 3]);
        }
        comm.close()
    })
    .run_ok(2);
}

#[test]
fn a_second_stream_that_waits_for_a_captured_call_is_captured_too_but_not_after_the_capture() {
    Job::new(|| {
        let (gpu, comm) = start()?;
        let second = gpu.0.context().new_stream().unwrap();
        let (values, mut copy) = (gpu.store(&[1.0_f32]), gpu.store(&[0.0_f32]));
        let (graph, captured) = capture(&gpu, || {
            let pending = comm.allreduce_async("x", values, ReduceOp::Sum);
            let end = LocalEnd::of(&pending).unwrap();
            let values = pending.wait_on_stream()?;
            end.order(&second)?;
            second.memcpy_dtod(&values, &mut copy).unwrap();
            order_streams(&second, &gpu.0).map(|()| (values, end))
        });
        let (_values, end) = captured?;
        end.order(&gpu.0.context().new_stream().unwrap())?;
        for sum in [2.0, 4.0] {
            graph.launch().unwrap();
            assert_eq!(Gpu::load(&copy), [sum]);
        }
        comm.close()
    })
    .run_ok(2);
}

#[test]
fn a_call_that_only_some_ranks_capture_is_a_mismatch() {
    Job::new(|| {
        let (gpu, comm) = start()?;
        let mut values = gpu.store(&[1]);
        let mut call = || comm.allreduce("x", &mut values, ReduceOp::Sum);
        let error = if comm.rank() == 0 { capture(&gpu, &mut call).1 } else { call() }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_mentions(error, &["rank 0 captured it in a CUDA graph but rank 1 did not"]);
        call()?;
        assert_eq!(Gpu::load(&values), [2]);
        comm.close()
    })
    .run_ok(2);
}

#[test]
fn a_replay_ends_when_a_peer_has_died() {
    let job = Job::new(|| {
        let (gpu, comm) = start()?;
        let mut values = gpu.store(&[1]);
        let (graph, called) = capture(&gpu, || comm.allreduce("x", &mut values, ReduceOp::Sum));
        called?;
        if comm.rank() == 0 {
            graph.launch().unwrap();
        }
        let met = comm.allreduce("rank 0 has begun its replay", &mut [0], ReduceOp::Sum);
        if comm.rank() == 1 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        gpu.0.synchronize().unwrap();
        assert_mentions(met.and_then(|()| comm.barrier()).unwrap_err(), &["rank 1 ("]);
        Ok(())
    });
    let outcome = job.run(2).remove(0);
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
}
