//! Sends and receives: their order, their buffering, and how they fail.

use std::time::Duration;

use ringfuse::{Config, ErrorKind, ReduceOp, Shaped, UNNAMED};
use support::assert_mentions;

use crate::{TRANSPORTS, job, on_each_transport};

#[test]
fn two_ranks_may_both_make_blocking_sends_of_large_tensors_first() {
    on_each_transport(2, |comm| {
        let tensor = |rank: usize| vec![rank as u8 + 1; (8 << 20) + 3];
        let (peer, mut values) = (1 - comm.rank(), tensor(comm.rank()));
        comm.send(&values, peer, 0)?;
        values.fill(0);
        comm.barrier()?;
        assert_eq!(comm.receive(&mut values, peer, 0)?, peer);
        assert!(values == tensor(peer));
        Ok(())
    });
}

#[test]
fn each_tag_keeps_its_order_and_transfers_take_no_place_among_unnamed_calls() {
    on_each_transport(2, |comm| {
        if comm.rank() == 1 {
            (0..3000_u64).try_for_each(|number| comm.send(&number, 0, number % 3))?;
        }
        let mut count = 1;
        comm.allreduce(UNNAMED, &mut count, ReduceOp::Sum)?;
        assert_eq!(count, 2);
        for tag in [2, 0, 1].into_iter().filter(|_| comm.rank() == 0) {
            let source = |index: u64| index.is_multiple_of(2).then_some(1);
            let all: Vec<_> =
                (0..1000).map(|it| comm.receive_async(0_u64, source(it), tag)).collect();
            for (index, pending) in (0..).zip(all) {
                assert_eq!(pending.wait()?, (3 * index + tag, 1));
            }
        }
        Ok(())
    });
}

#[test]
fn a_send_past_the_limit_waits_for_room_or_for_its_receive() {
    job(Config::new().send_buffer(10_000), 2, |comm| {
        if comm.rank() == 1 {
            for (tag, len) in [6000, 6000, 20_000].into_iter().enumerate() {
                comm.barrier()?;
                comm.barrier()?;
                let mut values = vec![0_u8; len];
                comm.receive(&mut values, 0, tag as u64)?;
                assert!(values.iter().all(|&value| usize::from(value) == tag + 1));
            }
            return Ok(());
        }
        let is_stuck = |send: &ringfuse::Pending<Vec<u8>>| {
            let is_done = comm.barrier().map(|()| send.is_done());
            comm.barrier().and(is_done.map(|is_done| !is_done))
        };
        comm.send(&[1_u8; 6000], 1, 0)?;
        let second = comm.send_async(vec![2_u8; 6000], 1, 1);
        assert!(is_stuck(&second)?);
        // The first has now been received. The second has no receive yet, so it ends by being copied.
        second.wait()?;
        let third = comm.send_async(vec![3_u8; 20_000], 1, 2);
        assert!(is_stuck(&third)? && is_stuck(&third)?);
        third.wait().map(drop)
    });
}

#[test]
fn a_mismatch_or_a_refusal_uses_up_one_send_and_one_receive() {
    job(Config::new(), 2, |comm| {
        if comm.rank() == 0 {
            comm.send(&[1_f32; 4], 1, 5)?;
            comm.send(&[2_i32; 4], 1, 5)?;
            assert_mentions(comm.send(&Shaped::new([3; 4], [5]), 1, 5).unwrap_err(), &["has 4"]);
            comm.send(&[4; 4], 1, 5)?;
            return comm.send(&[[5; 2]; 2], 1, 5);
        }
        let mut values = [0_i32; 4];
        let error = comm.receive(&mut values, None, 5).unwrap_err();
        assert_eq!(
            (error.kind(), &*error.to_string()),
            (
                ErrorKind::Mismatch,
                "receive from any rank to rank 1 with tag 5: rank 0 sent f32[4] but rank 1 expected i32[4]"
            )
        );
        let error = comm.receive(&mut values[..3], 0, 5).unwrap_err();
        assert_mentions(error, &["rank 0 sent i32[4] but rank 1 expected i32[3]"]);
        assert_mentions(comm.receive(&mut values, 0, 5).unwrap_err(), &["has 4 (on rank 0)"]);
        assert_mentions(comm.receive(&mut Shaped::new([0; 4], [5]), 0, 5).unwrap_err(), &["has 4"]);
        assert_eq!(values, [0; 4]);
        comm.receive(&mut values, 0, 5)?;
        assert_eq!(values, [5; 4]);
        Ok(())
    });
}

#[test]
fn a_peer_must_be_a_rank_of_the_communicator() {
    job(Config::new(), 1, |comm| {
        assert_mentions(comm.send(&1, 1, 3).unwrap_err(), &["send with tag 3: rank 1 is out of"]);
        assert_mentions(comm.receive(&mut 1, 1, 0).unwrap_err(), &["rank 1 is out of range"]);
        Ok(())
    });
}

#[test]
fn a_rank_may_send_to_itself_before_or_after_it_starts_the_receive() {
    for size in [1, 3] {
        on_each_transport(size, |comm| {
            let (rank, mut values) = (comm.rank(), vec![7_u32; 300_000]);
            comm.send(&values, rank, 0)?;
            values.fill(0);
            assert_eq!(comm.receive(&mut values, rank, 0)?, rank);
            assert!(values == [7; 300_000]);

            let receives = [Some(rank), None].map(|from| comm.receive_async(vec![0; 2], from, 1));
            comm.send(&[1, 2], rank, 1).and_then(|()| comm.send(&[3, 4], rank, 1))?;
            let [first, second] = receives.map(|it| it.wait());
            assert_eq!([first?, second?], [(vec![1, 2], rank), (vec![3, 4], rank)]);
            comm.barrier()
        });
    }
}

#[test]
fn a_rank_that_closes_delivers_what_it_sent_and_is_named_by_what_still_needs_it() {
    on_each_transport(3, |comm| {
        if comm.rank() > 0 {
            return comm.send(&comm.rank(), 0, 0);
        }
        let errors = [
            comm.receive(&mut 0_usize, 2, 1).unwrap_err(),
            comm.send(&0, 2, 0).unwrap_err(),
            comm.receive(&mut 0_usize, None, 1).unwrap_err(),
        ];
        for (error, who) in errors.into_iter().zip(["rank 2 (", "rank 2 (", "ranks 1-2 have"]) {
            assert_eq!(error.kind(), ErrorKind::PeerExited);
            assert_mentions(error, &[who, "exited"]);
        }
        for source in [2, 1] {
            assert_eq!(comm.receive_async(0, source, 0).wait()?, (source, source));
        }
        Ok(())
    });
}

#[test]
fn ranks_that_close_with_unmatched_receives_all_end() {
    on_each_transport(3, |comm| {
        let pending = comm.receive_async(0, None, 1);
        comm.close()?;
        assert_eq!(pending.wait().unwrap_err().kind(), ErrorKind::PeerExited);
        Ok(())
    });
}

#[test]
fn a_send_that_has_returned_and_is_never_received_fails_the_close_of_its_sender() {
    for transport in TRANSPORTS {
        let rank = |comm: ringfuse::Communicator| {
            if comm.rank() > 0 {
                comm.send(&1, comm.rank() - 1, 4)?;
            }
            comm.barrier()?;
            let closed = comm.close();
            assert_eq!((closed.is_ok(), &closed), (comm.rank() == 0, &comm.close()));
            Ok::<_, ringfuse::Error>(())
        };
        let launch = move || Config::new().transport(transport).launch(3, rank);
        let error = support::within_deadline(launch).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerExited);
        assert_mentions(error, &["its tensor is lost", "with tag 4", "has exited"]);
    }
}

#[test]
fn a_send_to_a_joined_rank_fails_if_it_is_awaited_and_can_get_no_room() {
    job(Config::new().send_buffer(10_000), 2, |comm| {
        if comm.rank() == 1 {
            comm.join()?;
            for (len, value) in [(6000, 1), (6000, 2), (1, 4)] {
                assert_eq!(comm.receive_async(vec![0_u8; len], 0, 0).wait()?.0, vec![value; len]);
            }
            return Ok(());
        }
        comm.send(&[1_u8; 6000], 1, 0)?;
        let second = comm.send_async(vec![2_u8; 6000], 1, 0);
        let error = comm.send(&[3_u8; 6000], 1, 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Joined);
        assert_mentions(error, &["rank 1 has joined", "RINGFUSE_SEND_BUFFER"]);
        let fourth = comm.send_async(vec![4_u8], 1, 0);
        comm.join()?;
        second.wait().and(fourth.wait()).map(drop)
    });
}

#[test]
fn a_rank_that_fails_ends_posted_receives_and_waiting_sends_with_its_name() {
    let results = support::within_deadline(|| {
        Config::new().send_buffer(2000).launch(2, |comm| {
            let peer = 1 - comm.rank();
            comm.send(&1, peer, 0)?;
            let (send, receive) =
                (comm.send_async([0; 1000], peer, 0), comm.receive_async(0, peer, 1));
            // Either rank may be told of the failure before its barrier has ended.
            if comm.barrier().is_ok() && comm.rank() == 1 {
                comm.abort("a test");
            }
            for error in [send.wait().unwrap_err(), receive.wait().unwrap_err()] {
                assert_mentions(error, &["rank 1 (", "has given up"]);
            }
            Ok::<_, ringfuse::Error>(())
        })
    });
    assert_eq!(results.unwrap_err().kind(), ErrorKind::PeerLost);
}

#[test]
fn a_joined_rank_fails_a_receive_from_it_and_gets_what_is_sent_to_it() {
    on_each_transport(2, |comm| {
        if comm.rank() == 1 {
            comm.send(&7, 0, 0)?;
            let early = comm.receive_async(0, 0, 0);
            comm.join()?;
            assert_eq!([early.wait()?.0, comm.receive_async(0, 0, 0).wait()?.0], [1, 2]);
            return Ok(());
        }
        for source in [Some(1), None] {
            let error = comm.receive(&mut 0, source, 1).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Joined);
            assert_mentions(error, &["rank 1 has joined without sending it"]);
        }
        assert_eq!(comm.receive_async(0, 1, 0).wait_timeout(Duration::MAX).unwrap()?, (7, 1));
        [1, 2].iter().try_for_each(|value| comm.send(value, 1, 0))?;
        comm.join().map(drop)
    });
}

#[test]
fn sets_of_the_same_ranks_are_independent_and_number_their_peers_themselves() {
    on_each_transport(3, |comm| {
        if comm.rank() == 0 {
            return Ok(());
        }
        let sets = [comm.process_set([2, 1])?, comm.process_set([1, 2])?];
        let (rank, peer) = (comm.rank() - 1, 2 - comm.rank());
        assert_eq!(sets.each_ref().map(|set| set.rank()), [rank; 2]);
        let mut sums = Vec::new();
        for index in [rank, peer] {
            sets[index].send(&index, peer, 0)?;
            sums.push((index, sets[index].allreduce_async(UNNAMED, index, ReduceOp::Sum)));
        }
        for (index, sum) in sums {
            assert_eq!(sets[index].receive_async(9, None, 0).wait()?, (index, peer));
            assert_eq!(sum.wait()?, 2 * index);
        }
        Ok(())
    });
}
