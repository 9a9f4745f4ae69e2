//! Ranks that still have batches recall the joined ranks for each step, and those then join again.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use ringfuse_proto::{
    Decision, Descriptor, ErrorKind, LeaveCause, Name, Outcome, Rank, RankSet, SetId,
};

use super::cluster::{Cluster, POLICY};
use super::sum;

fn control(name: Name) -> Arc<Descriptor> {
    Descriptor::control(SetId::WORLD, name)
}

fn outcomes(cluster: &Cluster, rank: Rank) -> Vec<Outcome> {
    let outcome = |decision: &Decision| match decision {
        Decision::Control { outcome, .. } => Some(outcome.clone()),
        _ => None,
    };
    cluster.decided[rank].iter().filter_map(outcome).collect()
}

/// Each step reduces gradients without the joined ranks, recalls them, and gathers weights with them.
#[test]
fn every_rank_takes_part_in_every_step_and_a_recalled_rank_is_never_the_last() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let members: Vec<_> =
            (0..rng.usize(1..7)).map(|member| (member / 2, rng.usize(1..3))).collect();
        let mut cluster = Cluster::new(&members, POLICY, 1 << 20, seed);
        let size = cluster.layout.size();
        for _epoch in 0..2 {
            let batches: Vec<_> = (0..size).map(|_| rng.usize(..4)).collect();
            let most = *batches.iter().max().unwrap();
            let active = |step| (0..size).filter(|&it| batches[it] > step).collect::<RankSet>();
            let script = |&batches: &usize| {
                let step = [sum("gradients", 1), control(Name::Recall), sum("weights", 1)];
                let steps = std::iter::repeat_n(step, batches).flatten();
                steps.chain([control(Name::Join)]).collect::<VecDeque<_>>()
            };
            let mut scripts: Vec<_> = batches.iter().map(script).collect();
            let (mut steps, mut last_ranks) = (vec![0; size], Vec::new());
            for (rank, script) in scripts.iter_mut().enumerate() {
                cluster.submit(rank, &script.pop_front().unwrap(), &[]);
            }
            let mut patience = 0..1_000_000;
            while last_ranks.len() < size {
                assert!(patience.next().is_some(), "seed {seed} does not end");
                cluster.step();
                for rank in 0..size {
                    let Some(decision) = cluster.decided[rank].pop() else { continue };
                    match decision {
                        Decision::Run(batch) if batch.items[0].descriptor == sum("weights", 1) => {
                            assert_eq!(batch.contributors.len(), size, "seed {seed}");
                            steps[rank] += 1;
                        }
                        Decision::Run(batch) => {
                            assert_eq!(batch.contributors, active(steps[rank]), "seed {seed}");
                        }
                        Decision::Control {
                            outcome: Outcome::Recalled { by }, descriptor, ..
                        } => {
                            assert_eq!(Some(by), active(steps[rank]).nth(0), "seed {seed}");
                            if descriptor.key.name == Name::Join {
                                scripts[rank].extend([sum("weights", 1), control(Name::Join)]);
                            }
                        }
                        Decision::Control { outcome: Outcome::Joined { last }, .. } => {
                            last_ranks.push(last);
                            continue;
                        }
                        other => panic!("seed {seed}: {other:?}"),
                    }
                    cluster.submit(rank, &scripts[rank].pop_front().unwrap(), &[]);
                }
            }
            assert_eq!(steps, vec![most; size], "seed {seed}");
            assert_eq!(last_ranks, vec![last_ranks[0]; size], "seed {seed}");
            assert_eq!(batches[last_ranks[0]], most, "seed {seed}");
        }
    }
}

#[test]
fn a_recall_waits_for_all_active_ranks_and_an_open_round_outlasts_it() {
    let mut cluster = Cluster::of(3);
    cluster.submit(0, &control(Name::Join), &[]);
    cluster.submit(1, &sum("early", 1), &[]);
    cluster.submit(1, &control(Name::Recall), &[]);
    cluster.settle();
    assert!(cluster.decided.iter().all(Vec::is_empty));

    cluster.submit(2, &control(Name::Recall), &[]);
    cluster.submit(2, &sum("early", 1), &[]);
    cluster.settle();
    for rank in 0..3 {
        assert_eq!(outcomes(&cluster, rank), [Outcome::Recalled { by: 1 }]);
        assert_eq!(cluster.decided[rank].len(), 1);
    }

    cluster.submit(0, &control(Name::Join), &[]);
    cluster.settle();
    let Some(Decision::Run(batch)) = cluster.decided[1].last() else { panic!("nothing has run") };
    assert_eq!(batch.contributors, RankSet::range(1..3));
}

#[test]
fn a_recall_fails_if_a_rank_has_left() {
    let mut cluster = Cluster::of(2);
    cluster.nodes[1].leave(1, SetId::WORLD, LeaveCause::Close, cluster.now);
    cluster.submit(0, &control(Name::Recall), &[]);
    cluster.settle();
    let [Outcome::Failed(failure)] = &outcomes(&cluster, 0)[..] else { panic!("no failure") };
    assert_eq!(failure.kind, ErrorKind::PeerExited);
    assert!(failure.message.starts_with("recall cannot finish: rank 1"), "{}", failure.message);
}
