//! Messages that decode but are nonsense.

use std::panic::catch_unwind;

use fastrand::Rng;
use ringfuse_proto::{Batch, Decision, Failure, Message, RankSet};

use crate::cluster::{Cluster, State};
use crate::node_checks::job;
use crate::sum;

fn has_bad_message(causes: &[Failure]) -> bool {
    causes.iter().any(|cause| cause.message.contains("sent a bad message"))
}

#[test]
fn no_message_of_a_correct_member_is_refused() {
    for seed in damage::seeds(200) {
        let causes = job(seed, None);
        assert!(!has_bad_message(&causes), "seed {seed}: {causes:?}");
    }
}

#[test]
fn damaged_messages_fail_the_job_or_are_handled() {
    let is_refused = |&seed: &u64| match catch_unwind(|| job(seed, Some(seed))) {
        Ok(causes) => has_bad_message(&causes),
        Err(_) => panic!("seed {seed}"),
    };
    assert!(damage::seeds(2000).filter(is_refused).count() > 400);
}

#[test]
fn a_batch_that_is_empty_or_has_a_rank_beyond_the_job_reaches_no_engine() {
    let mut cluster = Cluster::of(2);
    (0..2).for_each(|rank| cluster.submit(rank, &sum("x", 1), &[]));
    cluster.settle();
    let Decision::Run(batch) = &cluster.decided[1][0] else { panic!("{:?}", cluster.decided) };
    let run = |batch| Message::Decision(Decision::Run(batch));
    let ranks = RankSet::range(0..3);
    let too_wide = run(Batch { set: ranks.clone(), contributors: ranks, ..batch.clone() });
    let damaged = |seed| damage::message(run(batch.clone()), &mut Rng::with_seed(seed));
    let is_empty = |message: &Message| matches!(message, Message::Decision(Decision::Run(it)) if it.items.is_empty() && it.set == batch.set);
    for message in [too_wide, (0..).map(damaged).find(is_empty).unwrap()] {
        let mut cluster = Cluster::of(2);
        cluster.nodes[1].handle_message(0, message, cluster.now);
        cluster.settle();
        let State::Ended(Err(cause)) = &cluster.states[1] else { panic!("the job goes on") };
        assert!(cause.message.starts_with("rank 0 (node-0, pid 100) sent a bad message"));
        assert_eq!(cluster.decided[1], []);
    }
}
