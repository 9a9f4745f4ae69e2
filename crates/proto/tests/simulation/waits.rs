//! The waits that may be long by design: for a transfer and in a close. They stall only without progress.

use std::time::Duration;

use ringfuse_proto::{ErrorKind, LeaveCause, Policy, Rank, RankSet, SetId};

use crate::cluster::{Cluster, POLICY, State};
use crate::transfers::{receive, send};

const TIMEOUT: u64 = 20;

/// Ranks 0 and 1 share a host. So do ranks 2 and 3, and rank 2 is their relay.
fn cluster() -> Cluster {
    let stall_timeout = Duration::from_secs(TIMEOUT);
    let policy = Policy { stall_timeout, peer_timeout: Duration::MAX, ..POLICY };
    Cluster::new(&[(0, 1), (0, 1), (1, 1), (1, 1)], policy, 1 << 20, 0)
}

/// Lets `seconds` pass, in which each rank of `awaiting` waits for its receive from the other rank.
fn pass(cluster: &mut Cluster, seconds: u64, awaiting: &[(Rank, Rank)]) {
    for _ in 0..seconds {
        for &(rank, from) in awaiting {
            cluster.nodes[rank].awaits(rank, receive(Some(from), rank, 0).key.clone(), cluster.now);
        }
        cluster.pass(1);
    }
}

/// Lets the stall timeout pass several times, but with a transfer from `rank` to itself in between.
fn pass_with_progress(cluster: &mut Cluster, rank: Rank, awaiting: &[(Rank, Rank)]) {
    for _ in 0..5 {
        pass(cluster, TIMEOUT - 1, awaiting);
        cluster.submit(rank, &send(rank, rank, 1), &[]);
        cluster.submit(rank, &receive(Some(rank), rank, 1), &[]);
    }
    assert!(cluster.states.iter().all(|state| !matches!(state, State::Ended(Err(_)))));
}

fn close(cluster: &mut Cluster, rank: Rank) {
    cluster.nodes[rank].leave(rank, SetId::WORLD, LeaveCause::Close, cluster.now);
}

#[track_caller]
fn assert_stalled(cluster: &Cluster, member: usize, phrase: &str) {
    let State::Ended(Err(cause)) = &cluster.states[member] else { panic!("{:?}", cluster.states) };
    assert!(cause.kind == ErrorKind::Stalled && cause.message.contains(phrase), "{cause:?}");
}

#[test]
fn a_receive_stalls_only_while_it_is_awaited_and_nothing_is_matched() {
    let mut cluster = cluster();
    cluster.submit(3, &receive(Some(1), 3, 0), &[]);
    for _ in 0..3 {
        pass(&mut cluster, TIMEOUT - 1, &[(3, 1)]);
        pass(&mut cluster, 2 * TIMEOUT, &[]);
    }
    pass_with_progress(&mut cluster, 1, &[(3, 1)]);
    pass(&mut cluster, TIMEOUT + 2, &[(3, 1)]);
    assert_stalled(&cluster, 3, "for rank 1 (node-0, pid 101) to submit a send with tag 0");
    assert_eq!(cluster.nodes[1].hung_ranks(), &RankSet::single(1));
}

#[test]
fn ranks_that_receive_from_each_other_stall_and_neither_counts_as_hung() {
    let mut cluster = cluster();
    cluster.submit(0, &receive(Some(3), 0, 0), &[]);
    cluster.submit(3, &receive(Some(0), 3, 0), &[]);
    pass(&mut cluster, TIMEOUT + 2, &[(0, 3), (3, 0)]);
    assert_stalled(&cluster, 0, "for rank 0 (");
    assert_stalled(&cluster, 3, "for rank 3 (");
    assert!(cluster.nodes[0].hung_ranks().is_empty());
}

#[test]
fn the_close_of_the_coordinator_or_a_relay_stalls_when_nothing_is_matched_any_more() {
    for (closed, waiting) in [(&[0, 1, 2][..], "ranks 0, 2 have"), (&[2], "rank 2 has")] {
        let mut cluster = cluster();
        closed.iter().for_each(|&rank| close(&mut cluster, rank));
        pass_with_progress(&mut cluster, 3, &[]);
        cluster.pass(TIMEOUT);
        let report =
            format!("{waiting} waited 20.0 s for rank 3 (node-1, pid 103) to submit close");
        assert_stalled(&cluster, 2, &report);
        assert_eq!(cluster.nodes[3].hung_ranks(), &RankSet::single(3));
    }
}

#[test]
fn the_close_of_a_rank_that_nobody_needs_stalls_only_with_an_unmatched_transfer() {
    let mut cluster = cluster();
    close(&mut cluster, 1);
    cluster.submit(3, &send(3, 2, 0), &[]);
    cluster.pass(3 * TIMEOUT);
    assert!(cluster.states.iter().all(|state| *state == State::Running));
    close(&mut cluster, 3);
    cluster.pass(TIMEOUT);
    assert_stalled(&cluster, 3, "for rank 2 (node-1, pid 102) to submit a receive with tag 0");
}

#[test]
fn the_stall_timeout_holds_although_the_coordinator_is_frozen() {
    let waits: [fn(&mut Cluster); 3] = [
        |cluster| cluster.nodes[3].blocked(3, cluster.now),
        |cluster| cluster.nodes[3].awaits(3, receive(None, 3, 0).key.clone(), cluster.now),
        |cluster| cluster.nodes[2..].iter_mut().for_each(|node| node.retire()),
    ];
    for wait in waits {
        let mut cluster = cluster();
        cluster.states[0] = State::Frozen;
        for _ in 0..=TIMEOUT {
            wait(&mut cluster);
            cluster.pass(1);
        }
        assert_stalled(&cluster, 2, "no answer has come from rank 0 (node-0, pid 100)");
        assert_eq!(cluster.states[1], State::Running);
    }
}
