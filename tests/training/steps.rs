//! `Replica`: averaging, accumulation, sparse rows, local SGD, and the ends of uneven epochs.

use std::collections::BTreeMap;

use ringfuse::training::*;
use ringfuse::{Communicator, Compression, ErrorKind, Result, Shaped};
use support::assert_mentions;

use crate::{assert_close, job, noise, same_on_all_ranks, share};

pub const ADAM: Optimizer = Optimizer::adamw(0.02);

/// Makes a model with a dense vector and a table of 30 rows. Each rank draws different values.
pub fn model(
    comm: &Communicator,
    name: &str,
    optimizer: Optimizer,
    strategy: Strategy,
) -> Result<Replica> {
    let values = |len| (0..len).map(|index| noise(9000 + comm.rank(), index)).collect();
    let parameters =
        [("weight", Shaped::new(values(3), [3])), ("table", Shaped::new(values(90), [30, 3]))];
    Replica::new(comm, name, parameters, optimizer, strategy)
}

/// The mean gradient of a squared error over `samples`.
pub fn gradients(model: &Replica, samples: &[usize]) -> Gradients {
    samples.iter().fold(Gradients::new(), |all, &sample| {
        let (id, weight) = (sample * 7 % 30, &model["weight"]);
        let row = &model["table"][id * 3..][..3];
        let error = (0..3).map(|index| weight[index] * row[index]).sum::<f32>() - noise(sample, 0);
        let slope = |other: &[f32]| {
            other.iter().map(|value| value * error / samples.len() as f32).collect()
        };
        all.dense("weight", slope(row))
            .sparse("table", SparseRows::new(vec![id as u64], slope(weight), 3).unwrap())
    })
}

pub fn flat(model: &Replica) -> Vec<f32> {
    model.parameters().flat_map(|(_, values)| values).copied().collect()
}

fn twenty_steps(ranks: usize, optimizer: Optimizer, strategy: Strategy) -> Vec<f32> {
    same_on_all_ranks(job(ranks, move |comm| {
        let mut model = model(comm, "model", optimizer, strategy)?;
        for step in 0..20 {
            model.step(comm, gradients(&model, &share(step, comm.rank(), comm.size())))?;
        }
        Result::<_>::Ok(flat(&model))
    }))
}

fn scalar(comm: &Communicator, optimizer: Optimizer, strategy: Strategy) -> Result<Replica> {
    let one = |name| (name, Shaped::new(vec![1.0], [1]));
    Replica::new(comm, "model", ["used", "unused"].map(one), optimizer, strategy)
}

#[test]
fn ranks_match_one_process_with_the_combined_batch() {
    for optimizer in [ADAM, Optimizer::sgd(0.1).momentum(0.9).nesterov().weight_decay(0.01)] {
        let alone = twenty_steps(1, optimizer, Strategy::new());
        for ranks in [2, 3, 4] {
            assert_close(&twenty_steps(ranks, optimizer, Strategy::new()), &alone);
        }
    }
    let [full, compressed] = [Compression::None, Compression::F16].map(|compression| {
        twenty_steps(3, Optimizer::sgd(0.1), Strategy::new().compression(compression))
    });
    assert!(full != compressed && full.iter().zip(compressed).all(|(a, b)| (a - b).abs() < 1e-3));
}

#[test]
fn local_sgd_with_a_period_of_one_is_synchronous_sgd() {
    let [local, synchronous] = [Strategy::new().local_sgd(1), Strategy::new()];
    assert_close(
        &twenty_steps(3, Optimizer::sgd(0.1), local),
        &twenty_steps(3, Optimizer::sgd(0.1), synchronous),
    );
}

#[test]
fn local_sgd_on_uneven_shards_loses_no_local_step() {
    const BATCHES: [usize; 3] = [2, 4, 7];
    let ours = same_on_all_ranks(job(3, |comm| -> Result<_> {
        let strategy = Strategy::new().local_sgd(3).outer_rate(0.7).outer_momentum(0.9);
        let mut model = scalar(comm, Optimizer::sgd(0.1).momentum(0.5), strategy)?;
        let mut seen = Vec::new();
        for _epoch in 0..2 {
            for _ in 0..BATCHES[comm.rank()] {
                model.step(
                    comm,
                    Gradients::new().dense("used", vec![model["used"][0] - comm.rank() as f32]),
                )?;
            }
            finish_epoch(comm, &mut [&mut model])?;
            seen.extend([model["used"][0], model.steps() as f32]);
        }
        Ok(seen)
    }));

    let (mut shared, mut outer, mut inner, mut expected) = (1.0_f32, 0.0, [0.0; 3], Vec::new());
    for period in 0..6 {
        let mut changes = Vec::new();
        for rank in (0..3).filter(|&rank| BATCHES[rank] > period % 3 * 3) {
            let mut own = shared;
            for _ in 0..(BATCHES[rank] - period % 3 * 3).min(3) {
                inner[rank] = 0.5 * inner[rank] + own - rank as f32;
                own -= 0.1 * inner[rank];
            }
            changes.push(shared - own);
        }
        let change = changes.iter().sum::<f32>() / changes.len() as f32;
        outer = 0.9 * outer + change;
        shared -= 0.7 * (change + 0.9 * outer);
        expected.extend([shared, period as f32 + 1.0].into_iter().filter(|_| period % 3 == 2));
    }
    assert_close(&ours, &expected);
}

#[test]
fn a_gradient_of_one_rank_is_averaged_and_a_parameter_without_one_does_not_decay() {
    let ours = same_on_all_ranks(job(2, |comm| -> Result<_> {
        let mut model = scalar(comm, Optimizer::sgd(1.0).weight_decay(0.5), Strategy::new())?;
        let own = (comm.rank() == 0).then(|| ("used".to_owned(), vec![4.0]));
        model.step(
            comm,
            own.iter()
                .fold(Gradients::new(), |all, (name, values)| all.dense(name, values.clone())),
        )?;
        let mut gradients: BTreeMap<_, _> = own.into_iter().collect();
        average_gradients(comm, &mut gradients)?;
        Ok((model["used"][0], model["unused"][0], gradients))
    }));
    assert_eq!(ours, (1.0 - 2.0 - 0.5, 1.0, [("used".to_owned(), vec![2.0])].into()));
}

#[test]
fn partial_accumulations_are_flushed_and_two_models_may_share_their_names() {
    // The ranks have 10, 9 and 3 batches. For comparison, one process takes all the samples of each
    // of their steps as a single batch.
    const BATCHES: [usize; 3] = [10, 9, 3];
    let train = |comm: &Communicator| -> Result<_> {
        let strategy = Strategy::new().accumulate(if comm.size() == 1 { 1 } else { 4 });
        let mut models =
            [model(comm, "a", ADAM, strategy)?, model(comm, "b", Optimizer::sgd(0.1), strategy)?];
        for epoch in 0..3 {
            let of = |rank: usize, batches: std::ops::Range<usize>| {
                batches
                    .filter(move |&batch| batch < BATCHES[rank])
                    .map(move |batch| epoch * 100 + batch * 3 + rank)
            };
            let batches: Vec<Vec<usize>> = match comm.size() {
                1 => [0, 4, 8]
                    .map(|first| (0..3).flat_map(|rank| of(rank, first..first + 4)).collect())
                    .into(),
                _ => of(comm.rank(), 0..10).map(|sample| vec![sample]).collect(),
            };
            for (batch, model) in batches.iter().flat_map(|batch| [(batch, 0), (batch, 1)]) {
                models[model].step(comm, gradients(&models[model], batch))?;
            }
            let [a, b] = &mut models;
            finish_epoch(comm, &mut [b, a])?;
        }
        assert_eq!(models.each_ref().map(Replica::steps), [9, 9]);
        Ok(models.iter().flat_map(flat).collect::<Vec<_>>())
    };
    assert_close(&same_on_all_ranks(job(3, train)), &same_on_all_ranks(job(1, train)));
}

#[test]
fn joined_ranks_catch_up_by_broadcast_and_get_what_finishing_the_epoch_gives() {
    let train = |joins: bool| {
        same_on_all_ranks(job(3, move |comm| -> Result<_> {
            let mut model = model(comm, "model", ADAM, Strategy::new())?;
            for epoch in 0..6 {
                for batch in 0..[2, 3, 5][comm.rank()] {
                    model
                        .step(comm, gradients(&model, &share(epoch * 5 + batch, comm.rank(), 3)))?;
                }
                match joins {
                    true => model.broadcast(comm, comm.join()?.last_rank())?,
                    false => finish_epoch(comm, &mut [&mut model])?,
                }
            }
            Ok((flat(&model), model.steps()))
        }))
    };
    let (joined, finished) = (train(true), train(false));
    assert_eq!((joined.1, finished.1), (30, 30));
    assert_close(&joined.0, &finished.0);
}

#[test]
fn sparse_rows_are_merged_in_order_while_a_rank_has_joined() {
    job(3, |comm| {
        let rows = match comm.rank() {
            0 => SparseRows::new(vec![9, 2, 9], vec![1e8, 1.0, 5.0, 6.0, -1e8, 2.0], 2)?,
            1 => return comm.join().map(drop),
            _ => SparseRows::new(vec![u64::MAX, 9], vec![7.0, 8.0, 1.0, 4.0], 2)?,
        };
        let sum = sparse_allreduce(comm, "rows", &rows)?;
        assert_eq!(
            (sum.ids(), sum.values()),
            (&[2, 9, u64::MAX][..], &[5.0, 6.0, 1.0, 7.0, 7.0, 8.0][..])
        );
        comm.join().map(drop)
    });
}

#[test]
fn each_sample_is_in_one_shard_and_the_order_is_fixed() {
    for len in [0, 2, 10, 1001] {
        let shards = job(3, move |comm| {
            Result::<_>::Ok([0, 1].map(|epoch| Sampler::new(len).seed(5).shard(comm, epoch)))
        });
        let mut all: Vec<_> = shards.iter().flat_map(|[first, _]| first).copied().collect();
        all.sort();
        assert!(all.into_iter().eq(0..len) && (len < 10 || shards[0][0] != shards[0][1]));
    }
    let comm = ringfuse::init().unwrap();
    assert_eq!(Sampler::new(4).in_order().shard(&comm, 3), [0, 1, 2, 3]);
    assert_eq!(Sampler::new(8).shard(&comm, 0), [4, 2, 7, 6, 5, 1, 3, 0]);
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    job(2, |comm| {
        let mut replica = model(comm, "model", ADAM, Strategy::new())?;
        let (before, rows) = (flat(&replica), |id, width| {
            SparseRows::new(vec![id], vec![1.0; width], width).unwrap()
        });
        let good = || Gradients::new().dense("weight", vec![1.0; 3]);
        for (gradients, expected) in [
            (good().dense("wieght", vec![]), "\"wieght\": there is no such parameter"),
            (good().dense("table", vec![1.0]), "1 values do not fit the shape [30, 3]"),
            (good().sparse("table", rows(30, 3)), "row 30 is beyond"),
            (good().sparse("table", rows(0, 2)), "rows of width 2"),
        ] {
            let error = replica.step(comm, gradients).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_mentions(error, &[expected]);
        }
        finish_epoch(comm, &mut [&mut replica])?;
        assert_eq!(flat(&replica), before);

        let mut other = model(comm, "other", ADAM, Strategy::new())?;
        let error = [&mut replica, &mut other][comm.rank()].step(comm, good()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_mentions(error, &["ranks 0 and 1 are at steps or lookups of different models"]);
        let (mut a, mut b) = ([comm.rank() as u8], [comm.rank() as u8; 2]);
        let error =
            broadcast_parameters(comm, [(["a", "c"][comm.rank()], &mut a[..])], 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_mentions(error, &["\"a\" is [1] on some ranks and is missing on others"]);
        let mut both = [("a", &mut a[..]), ("b", &mut b[..])];
        both.rotate_left(comm.rank());
        broadcast_parameters(comm, both, 1)?;
        assert_eq!((a, b), ([1], [1, 1]));
        for (optimizer, strategy, expected) in [
            (
                ADAM,
                Strategy::new().accumulate(0),
                "the accumulation and the period must be at least 1",
            ),
            (ADAM, Strategy::new().local_sgd(2).outer_momentum(1.0), "but they are 1 and 1"),
            (Optimizer::sgd(f64::NAN), Strategy::new(), "values must be finite"),
        ] {
            let error = model(comm, "m", optimizer, strategy).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_mentions(error, &[expected]);
        }
        Result::<_>::Ok(())
    });
}

#[test]
fn a_rank_that_has_run_out_takes_the_learning_rate_of_the_others() {
    same_on_all_ranks(job(2, |comm| {
        let mut model = model(comm, "model", ADAM, Strategy::new().accumulate(2))?;
        for batch in 0..[3, 9][comm.rank()] {
            model.set_rate(0.1 / (batch + 1) as f64);
            model.step(comm, gradients(&model, &share(batch, comm.rank(), 2)))?;
        }
        finish_epoch(comm, &mut [&mut model])?;
        Result::<_>::Ok(flat(&model))
    }));
}

#[test]
fn a_step_on_which_the_ranks_disagree_loses_no_gradient() {
    job(2, |comm| {
        let sgd = Optimizer::sgd(1.0);
        let mut first = model(comm, "first", sgd, Strategy::new())?;
        let mut second = model(comm, "second", sgd, Strategy::new())?;
        let expected: Vec<f32> = first["weight"].iter().map(|weight| weight - 1.0).collect();
        let gradients = Gradients::new().dense("weight", vec![1.0; 3]);
        let error = [&mut first, &mut second][comm.rank()].step(comm, gradients).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        finish_epoch(comm, &mut [&mut first, &mut second])?;
        assert_eq!((&first["weight"], &second["weight"]), (&expected[..], &expected[..]));
        Result::<()>::Ok(())
    });
}

#[test]
fn the_outer_momentum_leaves_a_parameter_alone_that_has_stopped_getting_gradients() {
    let plain = Strategy::new().local_sgd(2).outer_rate(0.5).outer_momentum(0.9);
    for strategy in [plain, plain.outer_overlap()] {
        same_on_all_ranks(job(2, move |comm| {
            let mut model = scalar(comm, Optimizer::sgd(0.125), strategy)?;
            let mut epoch = |names: &[&str]| {
                for _ in 0..4 {
                    let own = names.iter().take(1 + comm.rank());
                    model.step(
                        comm,
                        own.fold(Gradients::new(), |all, &it| all.dense(it, vec![1.0])),
                    )?;
                }
                finish_epoch(comm, &mut [&mut model]).map(|()| flat(&model))
            };
            let (before, after) = (epoch(&["used", "unused"])?, epoch(&["used"])?);
            assert!(before[0] < 1.0 && after[0] == before[0] && after[1] < before[1]);
            Result::<_>::Ok(after)
        }));
    }
}
