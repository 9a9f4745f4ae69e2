//! Sends and receives on devices, and the sizes of the other operations that random programs miss.

use std::sync::Arc;
use std::time::Duration;

use ringfuse::cuda::Foreign;
use ringfuse::cuda::cudarc::driver::DevicePtr;
use ringfuse::{Config, ErrorKind, ReduceOp, ReduceOptions};
use support::assert_mentions;
use support::model::Memory;

use crate::harness::{Gpu, Job, double, process_index};

#[test]
fn both_ranks_may_send_first_and_reuse_their_buffers_while_a_third_takes_no_part() {
    Job::new(|| {
        let (comm, gpu) = (ringfuse::init()?, Gpu::new(process_index()));
        comm.allreduce("first", &mut gpu.store(&[1_f32]), ReduceOp::Sum)?;
        let (rank, len) = (comm.rank(), 1 << 20);
        let mut values = gpu.store(&vec![rank as u32 + 1; len]);
        if rank < 2 {
            comm.send(&values, 1 - rank, 0)?;
            gpu.0.memset_zeros(&mut values).unwrap();
            comm.send(&values, 1 - rank, 0)?;
        }
        comm.barrier()?;
        for expected in [2 - rank as u32, 0].into_iter().filter(|_| rank < 2) {
            assert_eq!(comm.receive(&mut values, None, 0)?, 1 - rank);
            assert!(Gpu::load(&values) == vec![expected; len]);
        }
        comm.close()
    })
    .run_ok(3);
}

#[test]
fn a_send_may_outlive_its_rank_or_wait_for_its_receive_and_must_match_its_memory() {
    Job::new(|| {
        let (comm, gpu) = (Config::new().send_buffer(4096).init()?, Gpu::new(process_index()));
        if comm.rank() == 1 {
            comm.send(&gpu.store(&[1_u8; 10]), 0, 0)?;
            comm.send(&gpu.store(&[2_u8; 10]), 0, 0)?;
            let large = comm.send_async(gpu.store(&[3_u8; 5000]), 0, 1);
            comm.barrier()?;
            assert!(!large.is_done());
            comm.barrier()?;
            return large.wait().and_then(|_| comm.close());
        }
        comm.barrier().and_then(|()| comm.barrier())?;
        assert_eq!(
            Gpu::load(&comm.receive_async(gpu.store(&[0_u8; 5000]), 1, 1).wait()?.0),
            [3; 5000]
        );
        assert_eq!(comm.receive(&mut 0, 1, 2).unwrap_err().kind(), ErrorKind::PeerExited);
        let error = comm.receive(&mut [0_u8; 10], 1, 0).unwrap_err();
        assert_mentions(error, &["rank 1 sent GPU memory but rank 0 expected host memory"]);
        assert_eq!(Gpu::load(&comm.receive_async(gpu.store(&[0_u8; 10]), 1, 0).wait()?.0), [2; 10]);
        comm.close()
    })
    .run_ok(2);
}

#[test]
fn a_send_that_finds_no_memory_for_its_copy_waits_for_its_receive() {
    let job = Job::new(|| {
        let (comm, gpu) = (ringfuse::init()?, Gpu::new(process_index()));
        let mut values = gpu.store(&[comm.rank() as u8; 5000]);
        comm.allreduce("warm-up", &mut gpu.store(&[1]), ReduceOp::Sum)?;
        if comm.rank() == 0 {
            (0..3).try_for_each(|_| comm.barrier())?;
            comm.receive(&mut values, 1, 0)?;
            assert_eq!(Gpu::load(&values), [1; 5000]);
            return comm.close();
        }
        double::set("largest allocation", 1000);
        let send = comm.send_async(values, 0, 0);
        // The copy has begun when the first barrier ends, and the second waits for it.
        (0..2).try_for_each(|_| comm.barrier())?;
        assert!(!send.is_done());
        comm.barrier()?;
        send.wait().and_then(|_| comm.close())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}

#[test]
fn a_failure_ends_a_send_whose_copy_is_stuck_and_frees_its_buffer_only_after_the_copy() {
    let job = Job::new(|| {
        let (comm, gpu) = (ringfuse::init()?, Gpu::new(process_index()));
        let (values, peer) = (Arc::new(gpu.store(&[1_u8; 100])), 1 - comm.rank());
        let address = values.device_ptr(&gpu.0).0;
        let buffer = unsafe { Foreign::<u8>::new(address, 100, gpu.0.clone(), values.clone()) };
        comm.allreduce("warm-up", &mut gpu.store(&[1]), ReduceOp::Sum)?;
        let slow_kernel = gpu.block_stream();
        let send = Some(comm.send_async(buffer, peer, 0)).filter(|_| comm.rank() == 0);
        let unmatched = comm.receive_async(0, peer, 1);
        double::wait_until("kernels", 1);
        if comm.allreduce("both are copying", &mut 0, ReduceOp::Sum).is_ok() {
            comm.abort("a test");
        }
        assert_mentions(unmatched.wait().unwrap_err(), &["has given up: a test"]);
        match send {
            Some(send) => assert_mentions(send.wait().unwrap_err(), &["has given up: a test"]),
            None => assert_eq!(Arc::strong_count(&values), 2),
        }
        drop(slow_kernel);
        while has_nccl_thread() {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(Arc::strong_count(&values), 1);
        Ok(())
    });
    job.on_double().inspect(|job| drop(job.run_ok(2)));
}

fn has_nccl_thread() -> bool {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.flat_map(|it| std::fs::read(it.path().join("comm"))).any(|it| it == b"ringfuse-gpu\n")
}

#[test]
fn reductions_that_are_larger_than_the_fusion_buffer_are_exact() {
    Job::new(|| {
        let (comm, gpu) = (Config::new().fusion_threshold(0).init()?, Gpu::new(process_index()));
        let values = |rank: usize| (0..700_001_u64).map(move |at| at << (8 * rank));
        let own: Vec<u64> = values(comm.rank()).collect();
        let pairs = || values(0).zip(values(1));

        let share = comm.reducescatter("x", &gpu.store(&own), ReduceOp::BitXor)?;
        let expected = pairs().map(|(a, b)| a ^ b).skip(comm.rank() * 350_001).take(350_001);
        assert!(Gpu::load(share.get_ref()).into_iter().eq(expected));
        for prescale in [1, 2] {
            let mut buffer = gpu.store(&own);
            let options =
                ReduceOptions::new(ReduceOp::Sum).prescale(prescale as f64).postscale(3.0);
            comm.reduce("x", &mut buffer, options, 1)?;
            let sums = pairs().map(|(a, b)| 3 * prescale * (a + b)).collect();
            assert!(Gpu::load(&buffer) == if comm.rank() == 1 { sums } else { own.clone() });
        }
        comm.close()
    })
    .run_ok(2);
}

#[test]
fn a_rank_may_send_to_itself_before_or_after_it_starts_the_receive() {
    Job::new(|| {
        let (comm, gpu) = (ringfuse::init()?, Gpu::new(process_index()));
        let (rank, mut values) = (comm.rank(), gpu.store(&[1_u32, 2, 3, 4]));
        comm.send(&values, rank, 0)?;
        gpu.0.memset_zeros(&mut values).unwrap();
        comm.receive(&mut values, rank, 0)?;
        let receive = comm.receive_async(gpu.store(&[0_u32; 4]), rank, 0);
        comm.send(&values, rank, 0)?;
        assert_eq!(Gpu::load(&receive.wait()?.0), [1, 2, 3, 4]);
        comm.close()
    })
    .run_ok(2);
}
