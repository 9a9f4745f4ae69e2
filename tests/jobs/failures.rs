//! What ends a job reaches every rank, with its first cause.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ringfuse::{Config, ErrorKind, ReduceOp};
use support::{assert_mentions, within_deadline};

use crate::TRANSPORTS;

#[test]
fn a_panic_fails_the_others_and_is_passed_on() {
    for (transport, culprit) in
        TRANSPORTS.into_iter().flat_map(|transport| [(transport, 0), (transport, 2)])
    {
        let errors = Arc::new(Mutex::new(Vec::new()));
        let seen = errors.clone();
        let body = move |comm: ringfuse::Communicator| {
            for step in 0.. {
                let pending = comm.allreduce_async("x", vec![0.0_f32; 1 << 20], ReduceOp::Sum);
                if comm.rank() == culprit && step == 3 {
                    resume_unwind(Box::new("the cause"));
                }
                if let Err(error) = pending.wait() {
                    assert_eq!(comm.barrier().as_ref(), Err(&error));
                    assert_eq!(comm.close().as_ref(), Err(&error));
                    seen.lock().unwrap().push(error.clone());
                    return Err(error);
                }
            }
            Ok(())
        };
        let panic = within_deadline(move || {
            catch_unwind(|| Config::new().transport(transport).launch(3, body))
        })
        .unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"the cause"));
        let errors = errors.lock().unwrap();
        assert_eq!(
            (errors.len(), errors[0].kind(), &errors[0]),
            (2, ErrorKind::PeerLost, &errors[1])
        );
        assert_mentions(&errors[0], &[&format!("rank {culprit} ("), "panicked"]);
    }
}

#[test]
fn a_panic_that_drops_a_process_set_is_named_and_the_job_goes_on_if_it_is_caught() {
    for culprit in [0, 2] {
        let body = move |comm: ringfuse::Communicator| {
            let set = comm.process_set(0..3)?;
            if comm.rank() == culprit {
                let unwind = AssertUnwindSafe(move || {
                    let _set = set;
                    resume_unwind(Box::new("the cause"))
                });
                catch_unwind(unwind).unwrap_err();
            } else {
                let error = set.barrier().unwrap_err();
                drop(set);
                assert_eq!(error.kind(), ErrorKind::PeerExited);
                assert_mentions(&error, &[&format!("cannot finish: rank {culprit} (")]);
                assert!(error.to_string().ends_with(") panicked"), "{error}");
            }
            comm.barrier()
        };
        within_deadline(move || ringfuse::launch(3, body)).unwrap();
    }
}

#[test]
fn launch_returns_the_error_that_caused_the_others() {
    for culprit in [0, 1, 2].repeat(10) {
        let result = within_deadline(move || {
            ringfuse::launch(3, |comm| -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
                if comm.rank() == culprit {
                    Err("no such file".into())
                } else {
                    Ok(comm.barrier()?)
                }
            })
        });
        assert_eq!(result.unwrap_err().to_string(), "no such file");
    }
}

#[test]
fn a_stall_timeout_fails_all_ranks_and_says_who_is_missing() {
    let error = within_deadline(|| {
        Config::new().stall_timeout(Duration::from_millis(300)).launch(3, |comm| {
            let name = if comm.rank() == 2 { "typo" } else { "x" };
            let error = comm.allreduce(name, &mut [1], ReduceOp::Sum).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Stalled);
            Err::<(), _>(error)
        })
    });
    assert_mentions(error.unwrap_err(), &["the job has stalled", "rank 2", "to submit allreduce"]);
}

#[test]
fn a_mismatch_reaches_every_rank_although_the_first_to_hear_of_it_ends_the_job() {
    for _ in 0..30 {
        let kinds = Arc::new(Mutex::new(Vec::new()));
        let seen = kinds.clone();
        let _ = within_deadline(move || {
            Config::new().launch(6, |comm| {
                let error =
                    comm.allreduce("x", &mut vec![0; comm.rank()], ReduceOp::Sum).unwrap_err();
                comm.abort("it has an error");
                seen.lock().unwrap().push(error.kind());
                Err::<(), _>(error)
            })
        });
        assert_eq!(*kinds.lock().unwrap(), [ErrorKind::Mismatch; 6]);
    }
}
