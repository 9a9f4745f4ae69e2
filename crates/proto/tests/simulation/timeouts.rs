//! The timeouts of single operations, and what fails when one runs out.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ringfuse_proto::{
    Decision, Descriptor, ErrorKind, Failure, Kind, LeaveCause, Name, Outcome, Overdue, Rank,
    RankSet, SetId,
};

use crate::cluster::{Cluster, POLICY, State};
use crate::{sum, tensor};

const SUBSET: SetId = SetId(1);

fn make_subset(cluster: &mut Cluster, ranks: RankSet) {
    let creation = Descriptor::control(SetId::WORLD, Name::Set(ranks.clone()));
    ranks.iter().for_each(|rank| cluster.submit(rank, &creation, &[]));
    cluster.settle();
    cluster.decided.iter_mut().for_each(Vec::clear);
}

fn on_subset(name: &str) -> Arc<Descriptor> {
    tensor(SUBSET, name, Kind::Broadcast { root: 0 }, &[1])
}

fn report_overdue(cluster: &mut Cluster, rank: Rank, descriptor: &Descriptor, is_stuck: bool) {
    let (key, title, timeout) =
        (descriptor.key.clone(), descriptor.title(), Duration::from_secs(3));
    let overdue = Overdue { rank, key, title, timeout, is_stuck };
    cluster.nodes[cluster.layout.member_of(rank)].report_overdue(overdue.into(), cluster.now);
}

fn failure(decision: &Decision) -> Option<&Failure> {
    match decision {
        Decision::Control { outcome: Outcome::Failed(cause), .. } => Some(cause),
        _ => None,
    }
}

fn cause_of_end(cluster: &Cluster, member: usize) -> &str {
    let State::Ended(Err(cause)) = &cluster.states[member] else { panic!("{:?}", cluster.states) };
    assert_eq!(cause.kind, ErrorKind::Stalled);
    &cause.message
}

#[test]
fn a_timeout_fails_all_operations_of_its_set_and_no_others() {
    let mut cluster = Cluster::of(4);
    make_subset(&mut cluster, RankSet::range(1..4));
    for descriptor in [on_subset("x"), on_subset("x"), Descriptor::control(SUBSET, Name::Join)] {
        [1, 3].into_iter().for_each(|rank| cluster.submit(rank, &descriptor, &[]));
    }
    cluster.pass(3);
    report_overdue(&mut cluster, 3, &on_subset("x"), false);
    cluster.settle();
    // The error may have to wait behind another set's batch, which is no reason to fail the job.
    report_overdue(&mut cluster, 3, &on_subset("x"), true);
    cluster.submit(2, &on_subset("x"), &[]);
    cluster.pass(1);
    assert_eq!(cluster.decided.iter().map(Vec::len).collect::<Vec<_>>(), [0, 3, 1, 3]);
    for decision in cluster.decided.iter().flatten() {
        let expected = r#"the process set has stalled and is unusable, because broadcast "x" has timed out after 3 s: ranks 1, 3 have waited 3.0 s for rank 2 (node-1, pid 102) to submit broadcast "x"."#;
        assert!(failure(decision).unwrap().message.starts_with(expected), "{decision:?}");
    }
    (0..4).for_each(|rank| cluster.submit(rank, &sum("y", 1), &[]));
    cluster.settle();
    assert!(cluster.decided.iter().all(|it| matches!(it.last(), Some(Decision::Run(_)))));
}

#[test]
fn whenever_a_set_fails_each_request_is_answered_once_and_all_ranks_run_the_same_operations() {
    let mut failed = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let members: Vec<_> =
            (0..rng.usize(2..=5)).map(|_| (rng.usize(..3), rng.usize(1..=2))).collect();
        let mut cluster = Cluster::new(&members, POLICY, 1 << 20, seed);
        let size = cluster.layout.size();
        make_subset(&mut cluster, RankSet::range(0..size));
        let mut left = vec![8; size];
        while left.iter().any(|&count| count > 0) {
            let rank = rng.usize(..size);
            if rng.usize(..20) == 0 {
                cluster.now += Duration::from_secs(3);
                cluster.nodes.iter_mut().for_each(|node| node.handle_tick(cluster.now));
                cluster.settle();
                report_overdue(&mut cluster, rank, &on_subset("x"), false);
            } else if left[rank] > 0 {
                left[rank] -= 1;
                cluster.submit(rank, &on_subset("x"), &[]);
            }
            (0..rng.usize(..30)).for_each(|_| cluster.step());
        }
        cluster.pass(2);
        let has_run = |decision: &Decision| match decision {
            Decision::Run(batch) => vec![true; batch.items.len()],
            _ => vec![failure(decision).is_none()],
        };
        let all: Vec<Vec<_>> =
            cluster.decided.iter().map(|it| it.iter().flat_map(has_run).collect()).collect();
        assert!(all.iter().all(|own| own.len() == 8 && *own == all[0]), "seed {seed}: {all:?}");
        assert!(all[0].is_sorted_by(|a, b| a >= b), "seed {seed}: {all:?}");
        failed += usize::from(!all[0][7]);
    }
    assert!((50..280).contains(&failed), "{failed}");
}

#[test]
fn a_timeout_on_the_whole_job_fails_the_job() {
    let mut cluster = Cluster::of(3);
    cluster.submit(2, &sum("x", 1), &[]);
    cluster.pass(4);
    report_overdue(&mut cluster, 2, &sum("x", 1), false);
    cluster.settle();
    for member in 0..3 {
        assert!(cause_of_end(&cluster, member).contains("timed out after 3 s: rank 2 has waited"));
    }
}

#[test]
fn an_operation_that_has_all_its_ranks_times_out_only_if_its_data_has_stopped() {
    let mut cluster = Cluster::of(4);
    make_subset(&mut cluster, RankSet::range(1..4));
    (1..4).for_each(|rank| cluster.submit(rank, &on_subset("x"), &[]));
    cluster.pass(3);
    // The next round of the name is young, and so is not the one that has timed out.
    cluster.submit(1, &on_subset("x"), &[]);
    report_overdue(&mut cluster, 1, &on_subset("x"), false);
    cluster.pass(1);
    assert!(cluster.states.iter().all(|state| *state == State::Running));
    assert!(cluster.decided.iter().flatten().all(|decision| failure(decision).is_none()));

    cluster.states[3] = State::Frozen;
    report_overdue(&mut cluster, 1, &on_subset("x"), true);
    cluster.pass(1);
    assert!(cause_of_end(&cluster, 1).contains("No answer has come from rank 3"));
}

#[test]
fn a_timeout_holds_although_the_coordinator_is_frozen() {
    let mut cluster = Cluster::of(4);
    cluster.states[0] = State::Frozen;
    cluster.submit(3, &sum("x", 1), &[]);
    cluster.pass(3);
    report_overdue(&mut cluster, 3, &sum("x", 1), false);
    cluster.settle();
    assert!(cause_of_end(&cluster, 3).contains("no answer has come from rank 0 (node-0, pid 100)"));
}

#[test]
fn the_error_with_which_a_rank_leaves_is_told_to_those_that_need_it_in_any_set() {
    let mut cluster = Cluster::of(3);
    make_subset(&mut cluster, RankSet::range(1..3));
    let cause = LeaveCause::Error("KeyError: 'oops'".into());
    cluster.nodes[2].leave(2, SetId::WORLD, cause, cluster.now);
    cluster.submit(1, &on_subset("x"), &[]);
    cluster.settle();
    assert_eq!(
        &*failure(&cluster.decided[1][0]).unwrap().message,
        r#"broadcast "x" cannot finish: rank 2 (node-1, pid 102) has left after an error: KeyError: 'oops'"#
    );
}
