//! Operations whose handles have been dropped: their errors, and how many there may be.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use ringfuse::{Communicator, Config, Error, ErrorKind, Foreign, ReduceOp, Result};
use support::{assert_mentions, within_deadline};

use crate::job;

const MOST: usize = 1 << 16;

fn error_of(config: Config, rank: fn(Communicator) -> Result<()>) -> Error {
    within_deadline(move || config.launch(2, rank)).unwrap_err()
}

/// Memory that is never touched takes no pages.
fn foreign<T: ringfuse::Element>(mut values: Vec<T>, witness: impl Send + 'static) -> Foreign<T> {
    // SAFETY: the owner keeps the elements alive, and nothing else uses them.
    unsafe { Foreign::new(values.as_mut_ptr(), values.len(), (values, witness)) }
}

#[test]
fn an_error_is_dropped_with_a_buffer_that_nobody_can_read() {
    job(Config::new(), 2, |comm| {
        drop(comm.allreduce_async("x", vec![0; 1 + comm.rank()], ReduceOp::Sum));
        comm.close()
    });
}

#[test]
fn a_missing_result_in_foreign_memory_fails_the_close() {
    fn rank<const HAS_ENDED: bool>(comm: Communicator) -> Result<()> {
        let buffer = foreign(vec![0; 1 + comm.rank()], ());
        let pending = comm.allreduce_async("x", buffer, ReduceOp::Sum);
        if HAS_ENDED {
            comm.barrier()?;
        }
        drop(pending);
        Ok(())
    }
    for rank in [rank::<false>, rank::<true>] {
        let error = error_of(Config::new(), rank);
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_mentions(error, &["nobody has waited for", "i32[1]", "i32[2]"]);
    }
}

#[test]
fn a_send_that_fails_without_a_handle_fails_the_close() {
    let error = error_of(Config::new().send_buffer(0), |comm| {
        if comm.rank() == 1 {
            drop(comm.send_async(1, 0, 3));
        }
        Ok(())
    });
    assert_mentions(error, &["nobody has waited for", "with tag 3", "has exited"]);
}

#[test]
fn a_rank_that_runs_ahead_waits_for_the_others() {
    let ahead = Arc::new(());
    job(Config::new(), 2, move |comm| {
        if comm.rank() == 1 {
            comm.barrier()?;
        }
        for count in 1..=MOST + 2000 {
            let witness = (comm.rank() == 0).then(|| ahead.clone());
            drop(comm.allreduce_async("x", foreign(vec![1_u8], witness), ReduceOp::Sum));
            assert!(Arc::strong_count(&ahead) <= MOST + 1000);
            if comm.rank() == 0 && count == MOST - 1 {
                comm.barrier()?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_can_get_no_room_fails_the_job() {
    let by_count = |comm: Communicator| {
        (0..2 * MOST * comm.rank()).for_each(|_| drop(comm.allreduce_async("x", 1, ReduceOp::Sum)));
        comm.barrier()
    };
    let by_bytes = |comm: Communicator| {
        for name in ["a", "b", "c", "d"].into_iter().filter(|_| comm.rank() == 1) {
            drop(comm.allreduce_async(name, vec![0_u8; 400 << 20], ReduceOp::Sum));
        }
        comm.barrier()
    };
    for rank in [by_count, by_bytes] {
        let error = error_of(Config::new().stall_timeout(Duration::from_secs(2)), rank);
        assert_eq!(error.kind(), ErrorKind::Stalled);
    }
}
