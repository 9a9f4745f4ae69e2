//! Waits for a transfer, and waits in `close`, end at the stall timeout.

use std::pin::pin;
use std::sync::Barrier;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ringfuse::{Communicator, Config, ErrorKind, Result};
use support::{assert_mentions, within_deadline};

/// Runs a job in which rank 0 does `first`, and rank 1 does `second` and then hangs until rank 0 has
/// returned. Checks that the job fails with a stall report that has these words.
fn assert_stalls(
    first: fn(&Communicator) -> Result<()>,
    second: fn(&Communicator) -> Result<()>,
    awaited: &str,
) {
    let config = Config::new().stall_timeout(Duration::from_millis(200)).send_buffer(0);
    let end = Barrier::new(2);
    let rank = move |comm: Communicator| {
        let result = [first, second][comm.rank()](&comm);
        end.wait();
        assert!(result.is_err() || comm.rank() == 1);
        result
    };
    let error = within_deadline(move || config.launch(2, rank)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Stalled);
    assert_mentions(error, &["for rank 1 (", awaited]);
}

fn receive(comm: &Communicator) -> Result<()> {
    comm.receive(&mut [0_u8], 1 - comm.rank(), 7).map(drop)
}

#[test]
fn a_receive_from_a_hung_rank_stalls() {
    assert_stalls(receive, |_| Ok(()), "a send with tag 7");
}

#[test]
fn ranks_that_both_receive_stall() {
    assert_stalls(receive, receive, "a send with tag 7");
}

#[test]
fn a_receive_that_a_task_awaits_stalls() {
    let poll = |comm: &Communicator| {
        let mut future = pin!(comm.receive_async([0_u8], Some(1), 7));
        loop {
            match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(result) => return result.map(drop),
                Poll::Pending => std::thread::park_timeout(Duration::from_millis(10)),
            }
        }
    };
    assert_stalls(poll, |_| Ok(()), "a send with tag 7");
}

#[test]
fn a_send_that_has_no_room_for_its_copy_stalls() {
    assert_stalls(|comm| comm.send(&[0_u8], 1, 7), |_| Ok(()), "a receive with tag 7");
}

#[test]
fn the_close_of_rank_0_stalls_while_another_rank_hangs() {
    assert_stalls(Communicator::close, |_| Ok(()), "to submit close");
}
