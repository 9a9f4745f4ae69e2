//! Ranks whose weights, settings or samplers differ get an error that names the difference.

use ringfuse::training::*;
use ringfuse::{Communicator, ErrorKind, Result};
use support::assert_mentions;

use crate::steps::{ADAM, flat, gradients, model};
use crate::{job, same_on_all_ranks};

fn steps(comm: &Communicator, model: &mut Replica, count: usize) -> Result<()> {
    (0..count).try_for_each(|step| model.step(comm, gradients(model, &[step + comm.rank()])))
}

/// The error that the body gives on each of 3 ranks.
fn mismatch(body: impl Fn(&Communicator) -> Result<()> + Send + Sync + 'static) -> String {
    same_on_all_ranks(job(3, move |comm| {
        let error = body(comm).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        Result::<_>::Ok(error.to_string())
    }))
}

#[test]
fn a_learning_rate_that_differs_fails_that_very_step() {
    let error = mismatch(|comm| {
        let mut model = model(comm, "model", ADAM, Strategy::new())?;
        steps(comm, &mut model, 3).unwrap();
        let before = flat(&model);
        model.set_rate(if comm.rank() == 2 { 0.5 } else { 0.25 });
        steps(comm, &mut model, 1).inspect_err(|_| assert_eq!(flat(&model), before))
    });
    assert_mentions(error, &["the learning rate is 0.25 on rank 0, and 0.5 on rank 2"]);
}

#[test]
fn a_setting_of_the_optimizer_or_the_strategy_that_differs_is_named() {
    let error = mismatch(|comm| {
        let optimizer = ADAM.weight_decay(if comm.rank() == 1 { 0.5 } else { 0.0 });
        steps(comm, &mut model(comm, "net", optimizer, Strategy::new().sharded())?, 1)
    });
    assert_mentions(error, &["weight_decay of \"net\" is 0 on ranks 0, 2, and 0.5 on rank 1"]);

    let error = mismatch(|comm| {
        let strategy = Strategy::new().local_sgd(2).outer_rate(1.0 + comm.rank() as f64);
        steps(comm, &mut model(comm, "net", ADAM, strategy)?, 2)
    });
    assert_mentions(error, &["outer_rate of \"net\" is 1 on rank 0, 2 on rank 1, and 3 on rank 2"]);
}

#[test]
fn the_options_of_a_table_must_be_the_same() {
    let error = mismatch(|comm| {
        let options = EmbeddingOptions::new(4, ADAM).admit_after(1 + comm.rank() as u64 / 2);
        Embedding::new(comm, "table", options).map(drop)
    });
    assert_mentions(error, &["admit_after of \"table\" is 1 on ranks 0-1, and 2 on rank 2"]);
}

#[test]
fn the_step_after_a_join_without_a_broadcast_fails() {
    for strategy in [Strategy::new(), Strategy::new().local_sgd(2)] {
        let error = mismatch(move |comm| {
            let mut model = model(comm, "model", ADAM, strategy)?;
            steps(comm, &mut model, if comm.rank() == 0 { 10 } else { 12 }).unwrap();
            comm.join().unwrap();
            steps(comm, &mut model, 2)
        });
        let difference = "\"model/table\" has one value on rank 0, and another on ranks 1-2";
        assert_mentions(error, &[difference, "1 more parameter", "After `join`"]);
    }
}

#[test]
fn unverified_ranks_may_differ() {
    let weights = job(2, |comm| {
        let mut model = model(comm, "model", ADAM, Strategy::new().unverified())?;
        steps(comm, &mut model, 1 + comm.rank())?;
        comm.join()?;
        steps(comm, &mut model, 100).map(|()| flat(&model))
    });
    assert_ne!(weights[0], weights[1]);
}

#[test]
fn samplers_with_different_seeds_or_lengths_fail_the_next_step() {
    type OfRank = fn(usize) -> Sampler;
    let samplers: [(OfRank, _); 2] = [
        (|rank| Sampler::new(9).seed(rank as u64), "rank 1 from Sampler::new(9).seed(1)"),
        (|rank| Sampler::new(9 + rank / 2).in_order(), "rank 2 from Sampler::new(10).in_order()"),
    ];
    for (sampler, phrase) in samplers {
        let error = mismatch(move |comm| {
            let mut model = model(comm, "model", ADAM, Strategy::new())?;
            let samples = sampler(comm.rank()).shard(comm, 0);
            model.step(comm, gradients(&model, &samples))
        });
        assert_mentions(error, &["rank 0 takes its samples from Sampler::new(9)", phrase]);
    }
}

#[test]
fn one_rank_may_use_a_sampler_of_its_own() {
    same_on_all_ranks(job(3, |comm| {
        let mut model = model(comm, "model", ADAM, Strategy::new())?;
        for epoch in 0..3 {
            for sample in Sampler::new(7).shard(comm, epoch) {
                model.step(comm, gradients(&model, &[sample]))?;
            }
            finish_epoch(comm, &mut [&mut model])?;
            if comm.rank() == 0 {
                assert_eq!(Sampler::new(2).in_order().shard(comm, 0), [0]);
            }
        }
        Result::<_>::Ok(flat(&model))
    }));
}

#[test]
fn ranks_may_start_two_data_sets_anew_at_different_steps() {
    same_on_all_ranks(job(2, |comm| {
        let mut model = model(comm, "model", ADAM, Strategy::new())?;
        let samplers = [Sampler::new(7), Sampler::new(9)];
        let mut samples = samplers.map(|it| it.shard(comm, 0)).concat();
        for step in 1..4 {
            model.step(comm, gradients(&model, &samples))?;
            samples = samplers[(step + comm.rank()) % 2].shard(comm, step as u64);
        }
        Result::<_>::Ok(flat(&model))
    }));
}
