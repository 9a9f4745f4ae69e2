//! The state machine of a step, on many simulated ranks with random programs. Every run is a function of
//! its seed, and `TEST_SEEDS` sets how many seeds run.

mod network;
mod rank;

use std::collections::BTreeSet;

use fastrand::Rng;
use ringfuse::training::step::*;
use ringfuse::{ErrorKind, Result};

use self::network::Network;
use self::rank::{Rank, Shape, Value, factor};

const SPARSE: Layout = Layout::Sparse { dimensions: 1 };
const PLAIN: Shape =
    Shape { parameters: 3, weighting: Weighting::Average, passes_per_step: 1, is_grouped: false };

/// The terms of one backward pass, each with the index of its parameter.
type Terms = Vec<(usize, Value)>;
type Gradients = Vec<Option<Value>>;

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("TEST_SEEDS").map_or(300, |count| count.parse().unwrap())
}

fn dense(number: f64) -> Value {
    Value { number, layout: Layout::Dense }
}

fn random_size(rng: &mut Rng) -> usize {
    if rng.u8(..20) == 0 { rng.usize(20..40) } else { rng.usize(1..6) }
}

/// One or two optimizers, whose parameters have the same names.
fn random_shapes(rng: &mut Rng) -> Vec<Shape> {
    let count = rng.usize(1..3);
    let shape = |_| Shape {
        parameters: rng.usize(1..5),
        weighting: rng.choice([Weighting::Sum, Weighting::Average, Weighting::Neutral]).unwrap(),
        passes_per_step: rng.u64(1..3),
        is_grouped: rng.u8(..4) == 0,
    };
    (0..count).map(shape).collect()
}

/// Reaches some parameters, in any order, and may reach one twice.
fn random_pass(rng: &mut Rng, shapes: &[Shape]) -> Terms {
    let parameters: usize = shapes.iter().map(|shape| shape.parameters).sum();
    let count = rng.usize(1..=parameters + 1);
    let term = |_| {
        let layout = if rng.u8(..3) == 0 { SPARSE } else { Layout::Dense };
        (rng.usize(0..parameters), Value { number: rng.i8(..).into(), layout })
    };
    (0..count).map(term).collect()
}

/// What one process would get from the passes of `active` ranks, for each optimizer.
fn expected<'a>(
    shapes: &[Shape],
    size: usize,
    active: usize,
    passes: impl Iterator<Item = &'a Terms>,
) -> Vec<Gradients> {
    let mut sums = vec![None; shapes.iter().map(|shape| shape.parameters).sum()];
    for &(index, term) in passes.flatten() {
        sums[index] = Some(term.plus(sums[index]));
    }
    let of_optimizer = |shape: &Shape| {
        let factor = factor(shape.weighting, size, active);
        let scaled = |sum: Value| Value { number: sum.number * factor, ..sum };
        sums.drain(..shape.parameters).map(|sum| sum.map(scaled)).collect()
    };
    shapes.iter().map(of_optimizer).collect()
}

#[track_caller]
fn assert_close(seed: u64, ours: &Gradients, expected: &Gradients) {
    let is_close = ours.iter().zip(expected).all(|pair| match pair {
        (Some(a), Some(b)) => a.layout == b.layout && (a.number - b.number).abs() < 1e-9,
        (a, b) => a == b,
    });
    assert!(is_close && ours.len() == expected.len(), "seed {seed}: {ours:?} is not {expected:?}");
}

#[test]
fn unequal_passes_missing_and_sparse_gradients_and_joins_give_what_one_process_gets() {
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let (size, shapes) = (random_size(rng), random_shapes(rng));
        // For each epoch, rank and step, the backward passes.
        let mut random_step =
            |_| -> Vec<Terms> { (0..rng.usize(..4)).map(|_| random_pass(rng, &shapes)).collect() };
        let lengths = &mut Rng::with_seed(!seed);
        let mut random_epoch = |_| -> Vec<Vec<Vec<Terms>>> {
            (0..size).map(|_| (0..lengths.usize(..5)).map(&mut random_step).collect()).collect()
        };
        let epochs: Vec<_> = (0..2).map(&mut random_epoch).collect();

        let network = Network::new(size);
        let program = async |number| -> Result<()> {
            let mut rank = Rank::new(&network, number, &shapes);
            rank.interrupts = (seed % 3 == 0).then(|| Rng::with_seed(seed * 100 + number as u64));
            for epoch in &epochs {
                for (step, passes) in epoch[number].iter().enumerate() {
                    for terms in passes {
                        rank.backward(terms, false).await?;
                    }
                    let active = epoch.iter().filter_map(|steps| steps.get(step));
                    let all = expected(&shapes, size, active.clone().count(), active.flatten());
                    for (optimizer, expected) in all.iter().enumerate() {
                        rank.synchronize(optimizer, Step::default()).await?;
                        assert_close(seed, &rank.apply(optimizer)?, expected);
                        rank.clear(optimizer)?;
                    }
                }
                rank.join().await;
            }
            Ok(())
        };
        network.run(seed, async |number| {
            program(number).await.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        });
    }
}

/// Whatever single ranks do to their gradients, the ranks step alike or all fail with one error.
#[test]
fn ranks_that_disagree_never_step_on_different_gradients() {
    let mut endings = BTreeSet::new();
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let (size, mut shapes) = (rng.usize(2..6), random_shapes(rng));
        // A pass that fails in the middle of a group makes the ranks' calls differ, which the engine reports.
        shapes.iter_mut().for_each(|shape| shape.is_grouped = false);
        let network = Network::new(size);
        let results = network.run(seed, async |number| {
            let rng = &mut Rng::with_seed(seed * 100 + number as u64);
            let (mut rank, mut steps) = (Rank::new(&network, number, &shapes), Vec::new());
            let mut program = async || -> Result<()> {
                for _ in 0..6 {
                    rank.backward(&random_pass(rng, &shapes), false).await?;
                    let mut order: Vec<_> = (0..shapes.len()).collect();
                    match rng.u8(..40) {
                        0 => rank.clear(0)?,
                        1 => order.reverse(),
                        2 => rank.assign(0, None),
                        3 | 4 => rank.assign(0, Some(dense(rng.f64()))),
                        5 | 6 => rank.add_noise(0, rng.f64()),
                        7 | 8 => rank.backward(&random_pass(rng, &shapes), false).await?,
                        9 => {
                            rank.backward(&random_pass(rng, &shapes), true).await?;
                            (0..shapes.len()).try_for_each(|optimizer| rank.clear(optimizer))?;
                        }
                        _ => {}
                    }
                    for optimizer in order {
                        rank.synchronize(optimizer, Step::default()).await?;
                        steps.push((optimizer, rank.apply(optimizer)?));
                        rank.clear(optimizer)?;
                    }
                }
                Ok(())
            };
            let error = program().await.err().map(|error| (error.kind(), error.to_string()));
            (steps, error)
        });
        assert!(results.iter().all(|it| *it == results[0]), "seed {seed}: {results:#?}");
        let phrases = [
            "different optimizers",
            "which backward passes",
            "more backward passes",
            "only some",
            "before they were",
        ];
        endings.insert(results[0].1.as_ref().map(|(kind, message)| {
            assert_eq!(*kind, ErrorKind::Mismatch);
            phrases.into_iter().find(|phrase| message.contains(phrase)).expect(message)
        }));
    }
    assert_eq!(endings.len(), 6, "the programs have reached only {endings:?}");
}

#[test]
fn ranks_that_have_run_out_take_part_in_every_step_with_what_they_have_accumulated() {
    const NAMES: [&str; 2] = ["first", "second"];
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let (size, accumulation) = (random_size(rng), rng.usize(1..4));
        let shapes =
            vec![Shape { weighting: Weighting::Sum, passes_per_step: u64::MAX, ..PLAIN }; 2];
        let batches: Vec<Vec<Terms>> = (0..size)
            .map(|_| (0..rng.usize(..8)).map(|_| random_pass(rng, &shapes)).collect())
            .collect();
        let network = Network::new(size);
        let results = network.run(seed, async |number| -> Result<_> {
            let mut rank = Rank::new(&network, number, &shapes);
            let mut steps: [Vec<_>; 2] = Default::default();
            // The rate that a rank has is the number of its batches so far.
            let mut step = async |rank: &mut Rank<'_>, model: usize, terms, rate, has_run_out| {
                let name = Some(NAMES[model].into());
                let step = Step {
                    name,
                    has_run_out,
                    terms,
                    rates: vec![rate],
                    needs_all_ranks: true,
                    ..Step::default()
                };
                let totals = rank.synchronize(model, step).await?;
                steps[model].push((totals, rank.apply(model)?));
                rank.clear(model)
            };
            let (mut unsent, mut rate) = ([0; 2], 0.0);
            for batch in &batches[number] {
                rank.backward(batch, false).await?;
                rate += 1.0;
                for (model, unsent) in unsent.iter_mut().enumerate() {
                    *unsent += 1;
                    if *unsent == accumulation as u64 {
                        step(&mut rank, model, std::mem::take(unsent), rate, false).await?;
                    }
                }
            }
            let names = NAMES.map(|name| StepName::new(name, StepKind::Update));
            loop {
                let waiting =
                    Waiting { unsent: (0..2).find(|&it| unsent[it] > 0).map(|it| names[it]) };
                let heard = network.say(number, &waiting.statement()).await;
                let Some(next) = waiting.next_step(&heard)? else { return Ok(steps) };
                let model = names.iter().position(|&name| name == next).unwrap();
                step(&mut rank, model, std::mem::take(&mut unsent[model]), rate, true).await?;
            }
        });
        let most = batches.iter().map(Vec::len).max().unwrap();
        for (model, steps) in results.into_iter().flat_map(|it| it.unwrap().into_iter().enumerate())
        {
            assert_eq!(steps.len(), most.div_ceil(accumulation), "seed {seed}");
            for (step, (totals, gradients)) in steps.iter().enumerate() {
                let passes = batches.iter().filter_map(|own| own.chunks(accumulation).nth(step));
                let rate = most.min((step + 1) * accumulation) as f64;
                let terms = passes.clone().flatten().count() as u64;
                assert_eq!(
                    *totals,
                    Totals {
                        ranks: size,
                        terms,
                        rates: Some(vec![rate]),
                        do_fingerprints_differ: false,
                        is_unchecked: false
                    }
                );
                assert_close(
                    seed,
                    gradients,
                    &expected(&shapes, size, size, passes.flatten())[model],
                );
            }
        }
    }
}

#[test]
fn a_steady_step_sums_one_digest_for_each_pass_that_is_due_and_one_for_itself() {
    for (passes_per_step, status_rounds) in [(1, 2), (2, 1)] {
        let network = Network::new(8);
        let terms: Terms = (0..3).map(|index| (index, dense(1.0))).collect();
        let results = network.run(0, async |number| -> Result<_> {
            let mut rank = Rank::new(&network, number, &[Shape { passes_per_step, ..PLAIN }]);
            for _ in 0..5 {
                rank.backward(&terms, false).await?;
                rank.synchronize(0, Step::default()).await?;
                assert_eq!(rank.apply(0)?, [Some(dense(1.0)); 3]);
                rank.clear(0)?;
            }
            Ok(())
        });
        results.into_iter().for_each(Result::unwrap);
        let count = |name| network.closed().iter().filter(|it| *it == name).count();
        // The first step also needs a status round that finds unmatched names, and a round that matches them.
        assert_eq!([SUM_NAME, GATHER_NAME, "0"].map(count), [5 * status_rounds + 2, 0, 5]);
    }
}

#[test]
fn changed_gradients_go_unchecked_only_while_all_ranks_agree_and_no_checksum_has_differed() {
    // For each step: whether the ranks' noise differs, whether rank 1 can check later, and the outcome.
    let steps = [
        (false, true, false),
        (false, true, true),
        (false, false, false),
        (true, false, false),
        (false, true, false),
    ];
    let network = Network::new(2);
    let results = network.run(0, async |number| -> Result<_> {
        let mut rank = Rank::new(&network, number, &[PLAIN]);
        for (differs, can_check_later, is_unchecked) in steps {
            rank.backward(&[(0, dense(1.0))], false).await?;
            rank.add_noise(0, if differs { 2.0 * number as f64 } else { 1.0 });
            let step = Step { can_check_later: can_check_later || number == 0, ..Step::default() };
            assert_eq!(rank.synchronize(0, step).await?.is_unchecked, is_unchecked);
            assert_eq!(rank.apply(0)?[0], Some(dense(2.0)));
            rank.clear(0)?;
        }
        Ok(())
    });
    results.into_iter().for_each(Result::unwrap);
}

#[test]
fn parameters_match_although_ranks_have_made_and_dropped_other_optimizers() {
    for seed in seeds() {
        let size = Rng::with_seed(seed).usize(2..6);
        let network = Network::new(size);
        let results = network.run(seed, async |number| -> Result<()> {
            let rng = &mut Rng::with_seed(seed * 100 + number as u64);
            let (mut rank, mut made, mut kept) = (Rank::new(&network, number, &[]), 0, 0);
            for _ in 0..4 {
                // Only the last of these is used, and a rank may keep any of them.
                for is_used in (0..=rng.usize(..3)).rev().map(|left| left == 0) {
                    rank.add_optimizer(&PLAIN);
                    if is_used {
                        let terms = [(3 * made + number % 3, dense(size as f64))];
                        rank.backward(&terms, false).await?;
                        rank.synchronize(kept, Step::default()).await?;
                        let senders = |index| (0..size).filter(|it| it % 3 == index).count() as f64;
                        let expected = (0..3).map(|it| (it < size).then(|| dense(senders(it))));
                        assert_close(seed, &rank.apply(kept)?, &expected.collect());
                    }
                    made += 1;
                    if rng.bool() { rank.drop_optimizer() } else { kept += 1 }
                }
            }
            Ok(())
        });
        assert!(results.iter().all(Result::is_ok), "seed {seed}: {results:?}");
    }
}

#[test]
fn a_parameter_that_a_rank_lacks_is_named_on_all_ranks() {
    let network = Network::new(3);
    let errors = network.run(0, async |number| {
        let shape = Shape { parameters: if number == 1 { 2 } else { 3 }, ..PLAIN };
        Rank::new(&network, number, &[shape]).synchronize(0, Step::default()).await.unwrap_err()
    });
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        support::assert_mentions(error, &["a gradient for \"2\", but rank 1 has not given"]);
    }
}

#[test]
fn a_sharded_step_recalls_joined_ranks_or_names_one() {
    for can_recall in [true, false] {
        let network = Network::new(3);
        let results = network.run(0, async |number| {
            if number == 1 {
                network.enter_join(number);
                return None;
            }
            let step = ShardedStep { description: "step", ranks: &[0, 1, 2], can_recall };
            Some(step.needs_recall(&network.say(number, &step.statement()).await))
        });
        for result in results.into_iter().flatten() {
            match can_recall {
                true => assert!(result.unwrap()),
                false => support::assert_mentions(result.unwrap_err(), &["rank 1 has joined"]),
            }
        }
    }
}
