//! Handles that are waited for, awaited, dropped and forgotten.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use ringfuse::{Config, Foreign, ReduceOp};
use support::{DEADLINE, within_deadline};

use crate::{TRANSPORTS, job, on_each_transport};

const LEN: usize = 100_000;

#[test]
fn abandoned_handles_still_serve_the_peers_and_keep_their_round() {
    on_each_transport(2, |comm| {
        let submit = |name, value: i32| comm.allreduce_async(name, vec![value; LEN], ReduceOp::Sum);
        if comm.rank() == 0 {
            drop(submit("x", 1));
            std::mem::forget(submit("forgotten", 5));
            let unwind = || {
                let _handle = submit("x", 2);
                resume_unwind(Box::new(()))
            };
            assert!(catch_unwind(AssertUnwindSafe(unwind)).is_err());
            // Freed memory would be reused, and overwritten, here.
            std::hint::black_box(vec![vec![-1; LEN]; 4]);
            comm.barrier()?;
        } else {
            comm.barrier()?;
            assert_eq!(submit("x", 10).wait()?, [11; LEN]);
            assert_eq!(submit("x", 20).wait()?, [22; LEN]);
            assert_eq!(submit("forgotten", 50).wait()?, [55; LEN]);
        }
        assert_eq!(submit("x", 3).wait()?, [6; LEN]);
        Ok(())
    });
}

#[test]
fn closing_finishes_what_was_submitted() {
    for early in 0..2 {
        on_each_transport(2, move |comm| {
            let pending = comm.allreduce_async("x", vec![1; LEN], ReduceOp::Sum);
            if comm.rank() == early {
                comm.close()?;
                assert!(pending.is_done());
            }
            assert_eq!(pending.wait()?, [2; LEN]);
            Ok(())
        });
    }
}

#[test]
fn a_timed_wait_returns_the_handle() {
    on_each_transport(2, |comm| {
        let mut pending = None;
        if comm.rank() == 0 {
            let waited = comm
                .allreduce_async("x", [1], ReduceOp::Sum)
                .wait_timeout(Duration::from_millis(20));
            pending = Some(waited.expect_err("rank 1 has not submitted"));
        }
        comm.barrier()?;
        let pending = pending.unwrap_or_else(|| comm.allreduce_async("x", [1], ReduceOp::Sum));
        assert_eq!(pending.wait_timeout(Duration::MAX).expect("there is no deadline")?, [2]);
        Ok(())
    });
}

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let (mut work, (sender, woken)) = (pin!(work), mpsc::channel());
    let waker = Waker::from(Arc::new(Signal(sender)));
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => return result,
            Poll::Pending => woken.recv_timeout(DEADLINE).unwrap(),
        }
    }
}

/// No caller ever drives the engine here, so this is also the test of background progress.
#[test]
fn a_handle_is_a_future() {
    on_each_transport(3, |comm| {
        block_on(async {
            let sum = comm.allreduce_async("x", vec![1.0_f32; 10 * LEN], ReduceOp::Sum).await?;
            assert!(sum.iter().all(|&value| value == 3.0));
            comm.join_async().await.map(drop)
        })
    });
}

/// With the shortest tick at a quarter of a second, lost wake-ups would overrun the deadline.
#[test]
fn many_threads_share_one_communicator() {
    on_each_transport(3, |comm| {
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let comm = &comm;
                scope.spawn(move || {
                    let name = thread.to_string();
                    for step in 0..500 {
                        let mut value = [step * 4 + thread];
                        match step % 2 {
                            0 => comm.allreduce(&name, &mut value, ReduceOp::Sum).unwrap(),
                            _ => {
                                value = comm
                                    .allreduce_async(&name, value, ReduceOp::Sum)
                                    .wait()
                                    .unwrap()
                            }
                        }
                        assert_eq!(value, [3 * (step * 4 + thread)]);
                    }
                });
            }
        });
        Ok(())
    });
}

#[test]
fn one_thread_drives_several_ranks() {
    for transport in TRANSPORTS {
        within_deadline(move || {
            let config = Config::new()
                .transport(transport)
                .size(3)
                .job(format!("one thread {}", std::process::id()));
            let starts = [0, 1, 2].map(|rank| {
                std::thread::spawn({
                    let config = config.clone();
                    move || config.rank(rank).init().unwrap()
                })
            });
            let comms = starts.map(|start| start.join().unwrap());
            for step in 0..100 {
                let pending = comms
                    .each_ref()
                    .map(|comm| comm.allreduce_async("x", vec![step; 10_000], ReduceOp::Sum));
                pending
                    .into_iter()
                    .for_each(|pending| assert_eq!(pending.wait().unwrap(), [3 * step; 10_000]));
            }
            // Rank 0 stays for as long as the others need it, so it closes last.
            comms.iter().rev().for_each(|comm| comm.close().unwrap());
        });
    }
}

#[test]
#[allow(unsafe_code)]
fn foreign_memory_lives_until_its_operation_has_ended() {
    let submitted = Arc::new(Barrier::new(2));
    job(Config::new(), 2, move |comm| {
        let memory = Arc::new(std::sync::Mutex::new(vec![1_u32; LEN]));
        let data = memory.lock().unwrap().as_mut_ptr();
        // SAFETY: the clone keeps the vector alive, and nothing uses it before the barrier below.
        let buffer = unsafe { Foreign::new(data, LEN, memory.clone()) };
        if comm.rank() == 0 {
            drop(comm.allreduce_async("x", buffer, ReduceOp::Sum));
            assert_eq!(Arc::strong_count(&memory), 2);
            submitted.wait();
        } else {
            submitted.wait();
            comm.allreduce_async("x", buffer, ReduceOp::Sum).wait()?;
        }
        comm.barrier()?;
        assert_eq!(Arc::into_inner(memory).unwrap().into_inner().unwrap(), [2; LEN]);
        Ok(())
    });
}

#[test]
fn polling_with_no_timeout_moves_the_data() {
    on_each_transport(2, |comm| {
        let mut pending = comm.allreduce_async("x", vec![1_u32; 40 * LEN], ReduceOp::Sum);
        loop {
            match pending.wait_timeout(Duration::ZERO) {
                Ok(sums) => break assert!(sums?.iter().all(|&sum| sum == 2)),
                Err(still_pending) => pending = still_pending,
            }
        }
        Ok(())
    });
}

#[test]
fn a_waker_that_panics_harms_no_other_operation() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            resume_unwind(Box::new(()));
        }
    }
    job(Config::new(), 2, |comm| {
        let waker = Waker::from(Arc::new(Panics));
        if comm.rank() == 1 {
            comm.barrier()?;
        }
        let mut pending = comm.allreduce_async("x", vec![1], ReduceOp::Sum);
        if comm.rank() == 0 {
            assert!(pin!(&mut pending).poll(&mut Context::from_waker(&waker)).is_pending());
            comm.barrier()?;
        }
        assert_eq!(pending.wait()?, [2]);
        comm.barrier()
    });
}

#[test]
fn a_blocking_call_from_a_waker_is_refused() {
    struct Blocking(Arc<ringfuse::Communicator>, mpsc::Sender<ringfuse::Result<()>>);
    impl Wake for Blocking {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0.allreduce("inner", &mut [1], ReduceOp::Sum)).unwrap();
        }
    }
    let is_registered = Barrier::new(2);
    job(Config::new(), 2, move |comm| {
        let error = if comm.rank() == 0 {
            let (comm, (sender, result)) = (Arc::new(comm), mpsc::channel());
            let (waker, pending) =
                (Waker::from(Arc::new(Blocking(comm.clone(), sender))), pin!(comm.barrier_async()));
            assert!(pending.poll(&mut Context::from_waker(&waker)).is_pending());
            is_registered.wait();
            result.recv().unwrap()
        } else {
            is_registered.wait();
            comm.barrier().and_then(|()| comm.allreduce("inner", &mut [1], ReduceOp::Sum))
        };
        support::assert_mentions(error.unwrap_err(), &["cannot make a blocking call"]);
        Ok(())
    });
}
