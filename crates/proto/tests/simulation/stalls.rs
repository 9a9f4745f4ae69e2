//! Stall reports, and the queries from which they are made.

use ringfuse_proto::{Descriptor, ErrorKind, Name, Policy, Purpose, RankSet, SetId};

use crate::cluster::{Cluster, POLICY, State};
use crate::sum;

#[test]
fn ranks_that_are_all_blocked_are_reported_once_and_at_once_with_where_they_parted() {
    let mut cluster = Cluster::of(4);
    for name in ["p", "q", "r", "s"] {
        (0..4).for_each(|rank| cluster.submit(rank, &sum(name, 1), &[]));
        cluster.settle();
    }
    (0..4).for_each(|rank| cluster.submit(rank, &sum(if rank == 3 { "b" } else { "a" }, 1), &[]));
    cluster.pass(1);
    for blocked in [3, 3, 4, 4] {
        assert_eq!(cluster.warnings.len(), usize::from(cluster.now.as_secs() > 3));
        cluster.now += std::time::Duration::from_secs(1);
        (0..blocked).for_each(|rank| cluster.nodes[rank].blocked(rank, cluster.now));
        cluster.settle();
        cluster.nodes[0].handle_tick(cluster.now);
        cluster.settle();
    }
    let expected = r#"every rank is waiting for another: ranks 0-2 have waited 4.0 s for rank 3 (node-1, pid 103) to submit allreduce "a".
  Rank 3 has waited 3.0 s for ranks 0-2 to submit allreduce "b".
  The ranks parted after allreduce "s": ranks 0-2 went on to allreduce "a"; rank 3 went on to allreduce "b".
  All ranks must give a tensor the same name."#;
    assert_eq!(cluster.warnings, [expected]);
}

#[test]
fn waiting_in_join_is_a_stall_only_without_progress() {
    let mut cluster = Cluster::of(2);
    cluster.submit(0, &Descriptor::control(SetId::WORLD, Name::Join), &[]);
    for _ in 0..100 {
        cluster.pass(50);
        cluster.submit(1, &sum("x", 1), &[]);
    }
    assert!(cluster.warnings.is_empty());
    cluster.pass(60);
    let [warning] = &cluster.warnings[..] else { panic!("{:?}", cluster.warnings) };
    assert!(
        warning
            .starts_with("rank 0 has waited 60.0 s for rank 1 (node-0, pid 101) to submit join.")
    );
}

#[test]
fn a_stall_is_a_warning_and_then_an_error_after_which_all_members_know_the_hung_ranks() {
    for (is_elastic, kind) in [(false, ErrorKind::Stalled), (true, ErrorKind::PeerLost)] {
        let members: Vec<_> = (0..8).map(|member| (member / 2, 1)).collect();
        let mut cluster = Cluster::new(&members, Policy { is_elastic, ..POLICY }, 1 << 20, 0);
        (0..8).for_each(|rank| cluster.submit(rank, &sum("w", 1), &[]));
        for rank in 0..4 {
            "abcde".chars().for_each(|name| cluster.submit(rank, &sum(&name.to_string(), 1), &[]));
        }
        cluster.pass(59);
        assert!(cluster.warnings.is_empty());
        cluster.pass(30);
        let five = r#"5 operations: allreduce "a", "b", "c" and 2 more"#;
        let expected = format!(
            r#"ranks 0-3 have waited 60.0 s for ranks 4-7 to submit {five}.
  The ranks parted after allreduce "w": ranks 0-3 went on to {five}; ranks 4-7 have submitted nothing since."#
        );
        assert_eq!(cluster.warnings, [expected]);
        cluster.pass(1800 - 90);
        assert!(cluster.states.iter().all(|state| *state == State::Running));
        cluster.pass(1);
        for (state, node) in cluster.states.iter().zip(&cluster.nodes) {
            let State::Ended(Err(cause)) = state else { panic!("{state:?}") };
            assert_eq!((cause.kind, node.hung_ranks()), (kind, &RankSet::range(4..8)));
            assert!(cause.message.ends_with("raise RINGFUSE_STALL_TIMEOUT."), "{cause:?}");
        }
    }
}

#[test]
fn a_rank_with_a_further_batch_gets_advice_on_join_and_nobody_counts_as_hung() {
    let mut cluster =
        Cluster::new(&[(0, 1), (0, 1)], Policy { is_elastic: true, ..POLICY }, 1 << 20, 0);
    [0, 1, 0].into_iter().for_each(|rank| cluster.submit(rank, &sum("gradient", 1), &[]));
    cluster.submit(1, &sum("accuracy", 1), &[]);
    cluster.pass(1800);
    let State::Ended(Err(cause)) = &cluster.states[1] else { panic!("{:?}", cluster.states) };
    assert!(cause.message.ends_with("call join() on every rank after its last one."), "{cause:?}");
    assert!(cause.kind == ErrorKind::Stalled && cluster.nodes[1].hung_ranks().is_empty());
}

#[test]
fn a_frozen_rank_delays_a_stall_report_by_a_second_and_is_named_in_it() {
    let policy = Policy { peer_timeout: std::time::Duration::MAX, ..POLICY };
    let mut cluster = Cluster::new(&[(0, 1), (0, 1)], policy, 1 << 20, 0);
    cluster.submit(0, &sum("x", 1), &[]);
    cluster.states[1] = State::Frozen;
    cluster.pass(61);
    let [warning] = &cluster.warnings[..] else { panic!("{:?}", cluster.warnings) };
    assert!(warning.contains("No answer has come from rank 1"), "{warning}");
}

#[test]
fn any_member_can_ask_any_ranks_and_each_that_can_be_reached_answers_once() {
    for origin in 0..6 {
        let mut cluster = Cluster::of(8);
        cluster.states[6] = State::Frozen;
        cluster.nodes[origin]
            .ask(RankSet::from_iter([0, 3, 4, 5, 7]), Purpose::Status { wants_stacks: false });
        cluster.settle();
        let mut answers: Vec<_> =
            cluster.answers.iter().map(|it| (it.ranks[0].rank, it.coordinator.is_some())).collect();
        answers.sort();
        assert_eq!(answers, [(0, true), (3, false), (4, false), (5, false)]);
    }
}

#[test]
fn the_wait_for_the_hung_rank_leads_the_report_although_a_join_has_waited_longer() {
    let mut cluster = Cluster::of(3);
    cluster.submit(0, &Descriptor::control(SetId::WORLD, Name::Join), &[]);
    cluster.pass(10);
    cluster.submit(1, &sum("x", 1), &[]);
    cluster.pass(50);
    assert!(
        cluster.warnings[0].starts_with("rank 1 has waited 50.0 s for rank 2 ("),
        "{:?}",
        cluster.warnings
    );
}
