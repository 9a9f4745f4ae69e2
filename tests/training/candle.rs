//! `DistributedOptimizer` and `Resumable`, which train candle's variables.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{AdamW, Init, ParamsAdamW, SGD, VarMap};
use ringfuse::Communicator;
use ringfuse::training::candle::{DistributedOptimizer, Resumable};
use ringfuse::training::{Checkpoint, Optimizer, StoredCheckpoint, Strategy, finish_epoch};

use crate::{assert_close, job, noise, same_on_all_ranks, share};

/// The ranks make their variables in different orders, and with different values.
fn variables(comm: &Communicator) -> Result<VarMap> {
    let (mut variables, mut names) = (VarMap::new(), ["a", "b", "unused"]);
    names.rotate_left(comm.rank() % 3);
    for name in names {
        variables.get((3, 3), name, Init::Const(0.0), DType::F32, &Device::Cpu)?;
        let values =
            (0..9).map(|index| noise(7000 + comm.rank(), index + name.as_bytes()[0] as usize));
        variables.set_one(name, Tensor::from_iter(values, &Device::Cpu)?.reshape((3, 3))?)?;
    }
    Ok(variables)
}

fn get(variables: &VarMap, name: &str) -> Tensor {
    variables.data().lock().unwrap()[name].as_tensor().clone()
}

fn loss(variables: &VarMap, samples: &[usize]) -> Result<Tensor> {
    let data = |first| {
        let values = samples
            .iter()
            .flat_map(|&sample| (first..first + 3).map(move |index| noise(sample, index)));
        Tensor::from_iter(values, &Device::Cpu)?.reshape(((), 3))
    };
    let output =
        data(0)?.matmul(&get(variables, "a").t()?)?.tanh()?.matmul(&get(variables, "b"))?;
    (output - data(3)?)?.sqr()?.mean_all()
}

fn flat(variables: &VarMap) -> Result<Vec<f32>> {
    Tensor::cat(&["a", "b", "unused"].map(|name| get(variables, name)), 0)?.flatten_all()?.to_vec1()
}

fn twenty_steps<O: candle_nn::Optimizer>(
    ranks: usize,
    config: O::Config,
    strategy: Strategy,
) -> Vec<f32>
where
    O::Config: Clone + Send + Sync + 'static,
{
    same_on_all_ranks(job(ranks, move |comm| {
        let variables = variables(comm)?;
        let mut optimizer =
            DistributedOptimizer::<O>::new(comm, "model", &variables, config.clone(), strategy)?;
        let unused = flat(&variables)?.split_off(18);
        for step in 0..20 {
            optimizer
                .backward_step(comm, &loss(&variables, &share(step, comm.rank(), comm.size()))?)?;
        }
        finish_epoch(comm, &mut [&mut optimizer])?;
        assert_eq!(flat(&variables)?[18..], unused);
        flat(&variables)
    }))
}

#[test]
fn ranks_match_one_process_and_our_adamw_matches_candles() {
    for strategy in [Strategy::new(), Strategy::new().accumulate(3)] {
        let config = ParamsAdamW { lr: 0.02, ..ParamsAdamW::default() };
        let alone = twenty_steps::<AdamW>(1, config.clone(), strategy);
        assert_close(&twenty_steps::<AdamW>(3, config, strategy), &alone);
        assert_close(&twenty_steps::<Resumable>(4, Optimizer::adamw(0.02), strategy), &alone);
    }
    let synchronous = twenty_steps::<SGD>(1, 0.1, Strategy::new());
    assert_close(&twenty_steps::<SGD>(3, 0.1, Strategy::new().local_sgd(1)), &synchronous);
}

#[test]
fn a_steady_step_has_its_gradients_planned() {
    job(2, |comm| {
        let variables = variables(comm)?;
        let mut optimizer =
            DistributedOptimizer::<SGD>::new(comm, "model", &variables, 0.1, Strategy::new())?;
        let mut step = || optimizer.backward_step(comm, &loss(&variables, &[comm.rank()])?);
        (0..4).try_for_each(|_| step())?;
        let before = comm.stats();
        step()?;
        let step = comm.stats().since(&before);
        // The other batch is the status round.
        assert_eq!((step.planned(), step.batches()), (2, 2));
        Result::Ok(())
    });
}

/// `backward_step` takes the storage of each gradient, which is right only if candle shares none of it.
#[test]
fn gradients_that_could_share_their_storage_and_those_of_the_programs_store_stay_intact() {
    job(2, |comm| {
        let variables = VarMap::new();
        let make = |name| variables.get((2, 2), name, Init::Const(0.0), DType::F32, &Device::Cpu);
        let (a, b, c) = (make("a")?, make("b")?, make("c")?);
        let mut optimizer =
            DistributedOptimizer::<SGD>::new(comm, "model", &variables, 1.0, Strategy::new())?;
        let factors =
            (Tensor::new(&[[1_f32, 2.0], [3.0, 4.0]], &Device::Cpu)? * comm.rank() as f64)?;
        let loss = || (((&a + &b)? + c.t()?)? * &factors)?.sum_all();
        optimizer.backward_step(comm, &loss()?)?;
        let store = loss()?.backward()?;
        optimizer.step(comm, &store)?;
        assert_eq!(store.get(&a).unwrap().to_vec2::<f32>()?, factors.to_vec2::<f32>()?);
        for variable in [a, b, c.t()?] {
            assert_eq!(variable.to_vec2::<f32>()?, [[-1.0, -2.0], [-3.0, -4.0]]);
        }
        Result::Ok(())
    });
}

#[test]
fn the_rules_are_the_same_on_slices_and_on_tensors() -> Result<()> {
    let sgd = Optimizer::sgd(0.1).weight_decay(0.1);
    for rule in [
        sgd,
        sgd.momentum(0.9),
        sgd.momentum(0.9).nesterov(),
        Optimizer::adamw(0.1).second_beta(0.9),
    ] {
        let variable = candle_core::Var::new(&[1.0_f32, -2.0], &Device::Cpu)?;
        let mut optimizer = <Resumable as candle_nn::Optimizer>::new(vec![variable.clone()], rule)?;
        let (mut weights, mut state) = ([1.0, -2.0], vec![0.0; 2 * rule.state_per_weight()]);
        for step in 1..=10 {
            candle_nn::Optimizer::backward_step(&mut optimizer, &variable.sqr()?.sum_all()?)?;
            let gradient = weights.map(|weight| 2.0 * weight);
            rule.update(&mut weights, &mut state, &gradient, step);
        }
        assert_close(&variable.to_vec1()?, &weights);
    }
    Ok(())
}

#[test]
fn a_gradient_of_one_rank_is_averaged_in_any_float_type() {
    for dtype in [DType::F32, DType::BF16, DType::F64] {
        let ours = same_on_all_ranks(job(2, move |comm| {
            let variables = VarMap::new();
            let [used, other] = ["used", "other"]
                .map(|name| variables.get((), name, Init::Const(1.0), dtype, &Device::Cpu));
            let (used, other) = (used?, other?);
            let mut optimizer =
                DistributedOptimizer::<SGD>::new(comm, "model", &variables, 1.0, Strategy::new())?;
            optimizer
                .backward_step(comm, &(if comm.rank() == 0 { &used } else { &other } * 4.0)?)?;
            used.to_dtype(DType::F32)?.to_scalar::<f32>()
        }));
        assert_eq!(ours, 1.0 - 2.0);
    }
}

#[test]
fn a_run_goes_on_from_its_checkpoint_as_if_it_had_not_stopped() {
    let local = Strategy::new().local_sgd(2).outer_momentum(0.9);
    for (rule, strategy) in
        [(Optimizer::adamw(0.02), Strategy::new()), (Optimizer::adamw(0.02), local)]
    {
        let run = |epochs: &'static [usize], folder: Arc<tempfile::TempDir>| {
            same_on_all_ranks(job(3, move |comm| {
                let variables = variables(comm)?;
                let mut optimizer = DistributedOptimizer::<Resumable>::new(
                    comm, "model", &variables, rule, strategy,
                )?;
                StoredCheckpoint::open(comm, &*folder)?
                    .map(|stored| optimizer.load(&stored))
                    .transpose()?;
                for epoch in epochs {
                    for batch in 0..[2, 4, 7][comm.rank()] {
                        optimizer.backward_step(
                            comm,
                            &loss(&variables, &share(epoch * 7 + batch, comm.rank(), 3))?,
                        )?;
                    }
                    finish_epoch(comm, &mut [&mut optimizer])?;
                }
                let mut checkpoint = Checkpoint::new();
                optimizer.save(&mut checkpoint)?;
                checkpoint.save(comm, &*folder)?;
                Result::Ok((flat(&variables)?, optimizer.steps()))
            }))
        };
        let [interrupted, uninterrupted] = [(); 2].map(|()| Arc::new(tempfile::tempdir().unwrap()));
        run(&[0], interrupted.clone());
        assert_eq!(run(&[1], interrupted), run(&[0, 1], uninterrupted));
    }
}

#[test]
fn the_state_of_adamw_is_not_taken_for_a_momentum() {
    job(1, |comm| {
        let (folder, variables) = (tempfile::tempdir()?, variables(comm)?);
        let new = |rule| {
            DistributedOptimizer::<Resumable>::new(comm, "model", &variables, rule, Strategy::new())
        };
        let (adamw, mut checkpoint) = (new(Optimizer::adamw(0.1))?, Checkpoint::new());
        adamw.save(&mut checkpoint)?;
        checkpoint.save(comm, &folder)?;
        let stored = StoredCheckpoint::open(comm, &folder)?.unwrap();
        let error = new(Optimizer::sgd(0.1).momentum(0.9))?.load(&stored).unwrap_err();
        support::assert_mentions(error, &["model/square/", "another optimizer"]);
        Result::Ok(())
    });
}

#[test]
fn a_sharded_optimizer_matches_the_unsharded_one() {
    let (config, sharded) =
        (ParamsAdamW { lr: 0.02, ..ParamsAdamW::default() }, Strategy::new().sharded());
    let alone = twenty_steps::<AdamW>(1, config.clone(), Strategy::new().accumulate(3));
    assert_close(&twenty_steps::<AdamW>(2, config, sharded.accumulate(3)), &alone);
    assert_close(
        &twenty_steps::<Resumable>(4, Optimizer::adamw(0.02), sharded.accumulate(3)),
        &alone,
    );
}

#[test]
fn checkpoints_pass_between_sharded_and_unsharded_jobs_even_if_shares_are_empty() {
    let run = |jobs: &[(usize, Strategy)]| {
        let (folder, mut last) = (Arc::new(tempfile::tempdir().unwrap()), Vec::new());
        for (epoch, &(ranks, strategy)) in jobs.iter().enumerate() {
            let folder = folder.clone();
            last = same_on_all_ranks(job(ranks, move |comm| {
                let (variables, cpu) = (variables(comm)?, &Device::Cpu);
                let scale = variables.get((), "scale", Init::Const(1.0), DType::F32, cpu)?;
                variables.get(2, "ids", Init::Const(7.0), DType::U32, cpu)?;
                let rule = Optimizer::adamw(0.02);
                let mut optimizer = DistributedOptimizer::<Resumable>::new(
                    comm, "model", &variables, rule, strategy,
                )?;
                if let Some(stored) = StoredCheckpoint::open(comm, &*folder)? {
                    optimizer.load(&stored)?;
                }
                for step in epoch * 3..epoch * 3 + 3 {
                    let loss = loss(&variables, &share(step, comm.rank(), comm.size()))?;
                    optimizer.backward_step(comm, &(loss * &scale)?)?;
                }
                let mut checkpoint = Checkpoint::new();
                optimizer.save(&mut checkpoint)?;
                checkpoint.save(comm, &*folder)?;
                Result::Ok([flat(&variables)?, vec![scale.to_scalar()?]].concat())
            }));
        }
        last
    };
    let (plain, sharded) = (Strategy::new(), Strategy::new().sharded());
    assert_close(
        &run(&[(3, sharded), (2, sharded), (2, plain), (4, sharded)]),
        &run(&[(1, plain); 4]),
    );
}

#[test]
fn local_sgd_keeps_the_precision_of_each_float_type() {
    let local = Strategy::new().local_sgd(2);
    for strategy in [local, local.outer_overlap()] {
        let ours = same_on_all_ranks(job(2, move |comm| {
            let variables = VarMap::new();
            let types = [
                (DType::F16, 1.0),
                (DType::BF16, 1.0),
                (DType::F32, 1.0),
                (DType::F64, 1.0 + 1e-12),
            ];
            let make = |(dtype, value): (DType, f64)| {
                variables.get((), dtype.as_str(), Init::Const(value), dtype, &Device::Cpu)
            };
            let all = types.into_iter().map(make).collect::<Result<Vec<_>>>()?;
            let mut optimizer =
                DistributedOptimizer::<SGD>::new(comm, "model", &variables, 0.125, strategy)?;
            let wide = || {
                Tensor::stack(
                    &all.iter().map(|it| it.to_dtype(DType::F64)).collect::<Result<Vec<_>>>()?,
                    0,
                )
            };
            for _ in 0..2 {
                optimizer
                    .backward_step(comm, &(wide()?.sum_all()? * (1 + 2 * comm.rank()) as f64)?)?;
            }
            finish_epoch(comm, &mut [&mut optimizer])?;
            wide()?.to_vec1::<f64>()
        }));
        assert_eq!(ours, [0.5, 0.5, 0.5, 1.0 + 1e-12 - 0.5]);
    }
}

#[test]
fn a_large_variable_and_a_small_one_are_sharded_together() {
    // The large one has over 1 MiB, so its collectives block.
    const LENGTHS: [usize; 2] = [140_002, 2];
    job(3, |comm| {
        let variables = VarMap::new();
        let make = |len: usize| {
            variables.get(len, &len.to_string(), Init::Const(0.0), DType::F64, &Device::Cpu)
        };
        let both = [make(LENGTHS[0])?, make(LENGTHS[1])?];
        let sharded = Strategy::new().sharded();
        let mut optimizer =
            DistributedOptimizer::<SGD>::new(comm, "model", &variables, 1.0, sharded)?;
        let mut gradients = Tensor::new(0_f32, &Device::Cpu)?.backward()?;
        for (variable, len) in both.iter().zip(LENGTHS) {
            let values = (0..len).map(|index| (index * 3 * comm.rank()) as f64);
            gradients.insert(variable, Tensor::from_iter(values, &Device::Cpu)?);
        }
        optimizer.step(comm, &gradients)?;
        for variable in both {
            let mut values = variable.to_vec1::<f64>()?.into_iter().enumerate();
            assert!(values.all(|(index, value)| (value + 3.0 * index as f64).abs() < 1e-6));
        }
        Result::Ok(())
    });
}

/// A batch norm's statistics are such variables without a gradient.
#[test]
fn a_flipped_bit_is_found_within_100_steps_but_a_variable_without_gradients_may_differ() {
    let error = same_on_all_ranks(job(3, |comm| {
        let mut variables = variables(comm)?;
        let mut optimizer =
            DistributedOptimizer::<SGD>::new(comm, "model", &variables, 0.0, Strategy::new())?;
        variables.set_one("unused", Tensor::full(comm.rank() as f32, (3, 3), &Device::Cpu)?)?;
        let mut steps = |variables: &VarMap| {
            (0..100).try_for_each(|step| optimizer.backward_step(comm, &loss(variables, &[step])?))
        };
        steps(&variables)?;
        let mut values: Vec<f32> = get(&variables, "b").flatten_all()?.to_vec1()?;
        values[4] = f32::from_bits(values[4].to_bits() ^ u32::from(comm.rank() == 1));
        variables.set_one("b", Tensor::from_vec(values, (3, 3), &Device::Cpu)?)?;
        Result::Ok(steps(&variables).unwrap_err().to_string())
    }));
    let difference = "\"model/b\" has one value on ranks 0, 2, and another on rank 1. No other";
    support::assert_mentions(error, &[difference]);
}
