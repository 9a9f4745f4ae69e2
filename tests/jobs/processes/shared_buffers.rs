//! What happens to a shared buffer when a peer freezes during an allreduce.

use std::time::Duration;

use ringfuse::{Config, ErrorKind, ReduceOp};
use rustix::process::{Pid, Signal, kill_process};

use super::program::{finish, rank_program, ringfuse};

/// Rank 0 stops rank 1 once rank 1 has begun to reduce. The job times out, and rank 0 takes its
/// buffer back. Rank 1 is then resumed and writes the rest of its share, which must not reach that
/// buffer.
#[test]
fn a_peer_that_wakes_after_the_failure_cannot_write_to_the_buffer() {
    let program = rank_program(|| {
        const LEN: usize = 32 << 20;
        let comm = Config::new().peer_timeout(Duration::from_secs(2)).init()?;
        let second_job = Config::new().init()?;
        let pids = comm.allgather("pids", &[std::process::id()])?;
        let peer = Pid::from_raw(pids.as_slice()[1] as i32).unwrap();
        let mut buffer = comm.shared_buffer::<f32>(LEN)?;
        buffer.fill(1.0);
        if comm.rank() == 1 {
            // The allreduce succeeds if rank 1 reads rank 0's "done" before it learns of the
            // failure.
            if comm.allreduce("x", &mut buffer, ReduceOp::Sum).is_ok() {
                assert!(buffer.iter().all(|&value| value == 2.0));
            }
            return second_job.barrier();
        }
        let watched = &raw const buffer[LEN / 2];
        let pending = comm.allreduce_async("x", buffer, ReduceOp::Sum);
        #[allow(unsafe_code)]
        // SAFETY: the operation keeps the pages mapped.
        while unsafe { watched.read_volatile() } == 1.0 {
            std::thread::yield_now();
        }
        kill_process(peer, Signal::STOP).unwrap();
        let buffer = pending.wait_or_recover().unwrap_or_else(|(error, buffer)| {
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            buffer
        });
        let recovered = buffer.to_vec();
        kill_process(peer, Signal::CONT).unwrap();
        second_job.barrier()?;
        assert!(buffer[..] == recovered);
        Ok(())
    });
    finish(ringfuse(&["run", "-n", "2"]).args(&program)).assert_success();
}
