use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::grad_clipping::GradientClipping;
use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrSchedulerConfig};
use burn::module::{Lora, Module, Param, ParamGroup};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdafactorConfig, GradientsParams, LambConfig, ModuleOptimizer, Optimizer, SgdConfig,
};
use burn::tensor::{DType, Device, Tensor};
use ringfuse::training::{Strategy, finish_epoch};
use ringfuse::{Compression, ErrorKind};
use ringfuse_burn::DistributedOptimizer;

use crate::model::{
    Network, RATE, adamw, device, distribute, noise, share, train, train_alone, weights,
};
use crate::{assert_close, assert_mentions, assert_within, job, same_on_all_ranks};

const PLAIN_AND_SHARDED: [Strategy; 2] = [Strategy::new(), Strategy::new().sharded()];

/// Trains for 4 steps on even shards, and returns the weights.
fn train_together(
    ranks: usize,
    optimizer: fn() -> ModuleOptimizer,
    strategy: Strategy,
) -> Vec<f32> {
    same_on_all_ranks(job(ranks, move |comm| {
        let mut optimizer = distribute(&comm, optimizer(), strategy)?;
        train(&comm, &mut optimizer, 0..4)?;
        Ok(weights(optimizer.module()))
    }))
}

fn whole_batches() -> impl Iterator<Item = Vec<usize>> {
    (0..4).map(|step| share(step, 0, 1))
}

fn sgd() -> ModuleOptimizer {
    SgdConfig::new().init()
}

/// Unlike AdamW, SGD shows an error in the scale of the gradients.
fn momentum() -> ModuleOptimizer {
    SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init()
}

#[test]
fn ranks_with_even_shards_match_one_process_with_the_combined_batch() {
    for optimizer in [momentum, adamw] {
        let expected = train_alone(optimizer(), whole_batches());
        for strategy in PLAIN_AND_SHARDED {
            // With 6 ranks, some own none of the 4 parameters.
            for ranks in [1, 2, 3, 6] {
                assert_close(&train_together(ranks, optimizer, strategy), &expected);
            }
        }
    }
}

#[test]
fn a_steady_step_has_its_gradients_planned() {
    job(2, |comm| {
        let mut optimizer = distribute(&comm, sgd(), Strategy::new())?;
        train(&comm, &mut optimizer, 0..4)?;
        let before = comm.stats();
        let loss = optimizer.module().loss(&share(4, comm.rank(), comm.size()));
        optimizer.backward_step(&comm, RATE, loss)?;
        let step = comm.stats().since(&before);
        // The other batch is the status round.
        assert_eq!((step.planned(), step.batches()), (4, 2));
        Ok(())
    });
}

#[test]
fn ranks_with_uneven_shards_match_one_process_with_the_combined_batch() {
    // The number of batches that each rank has, in each of two epochs.
    const BATCHES: [[usize; 3]; 2] = [[1, 4, 2], [3, 0, 1]];
    let batch = |epoch: usize, step: usize, rank: usize| share(4 * epoch + step, rank, 3);
    let combined = |epoch: usize, step: usize| -> Vec<usize> {
        let ranks = (0..3).filter(|&rank| step < BATCHES[epoch][rank]);
        ranks.flat_map(|rank| batch(epoch, step, rank)).collect()
    };
    for optimizer in [momentum, adamw] {
        let steps = [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 1), (1, 2)];
        let expected = train_alone(optimizer(), steps.map(|(epoch, step)| combined(epoch, step)));
        for strategy in PLAIN_AND_SHARDED {
            let (ours, steps) = same_on_all_ranks(job(3, move |comm| {
                let mut optimizer = distribute(&comm, optimizer(), strategy)?;
                for (epoch, batches) in BATCHES.iter().enumerate() {
                    for step in 0..batches[comm.rank()] {
                        let gradients =
                            optimizer.module().gradients(&batch(epoch, step, comm.rank()));
                        optimizer.step(&comm, RATE, gradients)?;
                    }
                    finish_epoch(&comm, &mut [&mut optimizer])?;
                }
                Ok((weights(optimizer.module()), optimizer.steps()))
            }));
            assert_close(&ours, &expected);
            assert_eq!(steps, 7);
        }
    }
}

#[test]
fn sharding_keeps_the_results_of_optimizers_that_need_whole_tensors() {
    let optimizers: [fn() -> ModuleOptimizer; 3] = [
        || LambConfig::new().init(),
        || AdafactorConfig::new().init(),
        || sgd().with_grad_clipping(GradientClipping::Norm(0.1)),
    ];
    for optimizer in optimizers {
        let ours = train_together(3, optimizer, Strategy::new().sharded());
        assert_close(&ours, &train_alone(optimizer(), whole_batches()));
    }
}

#[test]
fn a_sharded_rank_steps_only_its_share_of_the_weights() {
    #[derive(Clone, Default)]
    struct CountWeights(Arc<AtomicUsize>);
    impl Optimizer for CountWeights {
        type State<const D: usize> = ();
        fn step<const D: usize>(
            &self,
            _: f64,
            tensor: Tensor<D>,
            _: Tensor<D>,
            _: Option<()>,
        ) -> (Tensor<D>, Option<()>) {
            self.0.fetch_add(tensor.shape().num_elements(), Relaxed);
            (tensor, None)
        }
        fn to_device<const D: usize>((): (), _: &Device) {}
    }
    let stepped = job(2, |comm| {
        let counter = CountWeights::default();
        let mut optimizer = distribute(&comm, counter.clone().into(), Strategy::new().sharded())?;
        train(&comm, &mut optimizer, 0..1)?;
        Ok(counter.0.load(Relaxed))
    });
    // The parameters have 15, 5, 10 and 2 weights.
    assert_eq!(stepped, [15, 5 + 10 + 2]);
}

#[test]
fn a_rank_that_has_finished_takes_over_the_rate_of_each_group() {
    fn rates(step: usize) -> ModuleLearningRate {
        let config = ModuleLrSchedulerConfig::new((RATE / (step + 1) as f64).into());
        let config = config.with_group(ParamGroup::from_predicate("bias"), 0.1 * step as f64);
        config.init().unwrap().step()
    }
    let (mut expected, mut alone) = (Network::new(0), adamw());
    for (step, batch) in whole_batches().enumerate() {
        let gradients = expected.gradients(&batch);
        expected = alone.step(rates(step), expected, gradients);
    }
    for strategy in PLAIN_AND_SHARDED {
        let ours = same_on_all_ranks(job(2, move |comm| {
            let mut optimizer = distribute(&comm, adamw(), strategy)?;
            for (step, batch) in whole_batches().enumerate().filter(|_| comm.rank() == 1) {
                optimizer.backward_step(&comm, rates(step), optimizer.module().loss(&batch))?;
            }
            finish_epoch(&comm, &mut [&mut optimizer])?;
            Ok(weights(optimizer.module()))
        }));
        assert_close(&ours, &weights(&expected));
    }
}

#[test]
fn accumulated_batches_count_as_one_batch_and_the_rest_is_not_lost() {
    let batches = [(0..36).collect(), (36..48).collect()];
    let expected = train_alone(momentum(), batches);
    for strategy in PLAIN_AND_SHARDED {
        assert_close(&train_together(2, momentum, strategy.accumulate(3)), &expected);
    }
}

#[test]
fn compression_rounds_the_gradients_a_little() {
    let exact = train_alone(sgd(), whole_batches());
    for strategy in PLAIN_AND_SHARDED {
        let ours = train_together(2, sgd, strategy.compression(Compression::Bf16));
        assert_within(2e-3, &ours, &exact);
        assert!(ours.iter().zip(&exact).any(|(a, b)| (a - b).abs() > 1e-5));
    }
}

#[test]
fn local_sgd_averages_the_weights_that_the_ranks_reach_alone() {
    let alone = |rank| train_alone(adamw(), (0..4).map(|step| share(step, rank, 2)));
    let mean: Vec<f32> = alone(0).iter().zip(alone(1)).map(|(a, b)| (a + b) / 2.0).collect();
    assert_close(&train_together(2, adamw, Strategy::new().local_sgd(4)), &mean);
}

#[test]
fn a_missing_gradient_counts_as_zeros_unless_all_ranks_lack_it() {
    for strategy in PLAIN_AND_SHARDED {
        let ours = same_on_all_ranks(job(2, move |comm| {
            let decay = Some(burn::optim::decay::WeightDecayConfig::new(0.5));
            let sgd = SgdConfig::new().with_weight_decay(decay).init();
            let module = [(); 2].map(|()| Param::<Tensor<1>>::from_data([2.0], &device()));
            let mut optimizer = DistributedOptimizer::new(&comm, "pair", module, sgd, strategy)?;
            let mut gradients = GradientsParams::new();
            if comm.rank() == 1 {
                let gradient = Tensor::<1>::from_data([6.0], &device().inner());
                gradients.register(optimizer.module()[0].id, gradient);
            }
            optimizer.step(&comm, 0.25, gradients)?;
            Ok(weights(optimizer.module()))
        }));
        assert_eq!(ours, [2.0 - 0.25 * (6.0 / 2.0 + 0.5 * 2.0), 2.0]);
    }
}

#[test]
fn parameters_keep_their_float_type() {
    for strategy in [Strategy::new(), Strategy::new().sharded(), Strategy::new().local_sgd(1)] {
        job(2, move |comm| {
            let dtypes = [DType::F16, DType::BF16, DType::F64];
            let one = |dtype| Param::from_tensor(Tensor::<1>::ones([1], (&device(), dtype)));
            let mut optimizer =
                DistributedOptimizer::new(&comm, "ones", dtypes.map(one), sgd(), strategy)?;
            let mut gradients = GradientsParams::new();
            for parameter in optimizer.module() {
                gradients.register(parameter.id, parameter.val().inner() * comm.rank() as f32);
            }
            optimizer.step(&comm, 0.5, gradients)?;
            assert_eq!(weights(optimizer.module()), [0.75; 3]);
            assert_eq!(optimizer.module().each_ref().map(|it| it.dtype()), dtypes);
            Ok(())
        });
    }
}

#[test]
fn gradient_checkpointing_stays_on_when_weights_are_replaced() {
    job(2, |comm| {
        let device = device().gradient_checkpointing();
        let module = [0, 1].map(|seed| Param::from_tensor(noise(&[seed], 2, &device)));
        let mut optimizer =
            DistributedOptimizer::new(&comm, "pair", module, sgd(), Strategy::new().sharded())?;
        for _ in 0..2 {
            let [a, b] = optimizer.module().each_ref().map(Param::val);
            assert_eq!(
                b.gradient_checkpointing_strategy(),
                device.gradient_checkpointing_strategy()
            );
            optimizer.backward_step(&comm, RATE, (a * b * noise(&[2], 2, &device)).sum())?;
        }
        Ok(())
    });
}

#[test]
fn lora_trains_its_adapters_and_leaves_the_base_alone() {
    let base = || Network::new(0).no_grad();
    for strategy in PLAIN_AND_SHARDED {
        let results = job(2, move |comm| {
            let adapted = base().apply_lora(Lora::new(2, 2.0));
            let mut optimizer =
                DistributedOptimizer::new(&comm, "net", adapted, adamw(), strategy)?;
            // The adapters start with random values, so the lone process starts from a copy.
            let (mut expected, mut alone) = (optimizer.module().valid().train(), adamw());
            for batch in whole_batches() {
                let gradients = expected.gradients(&batch);
                expected = alone.step(RATE, expected, gradients);
            }
            train(&comm, &mut optimizer, 0..4)?;
            assert_close(&weights(optimizer.module()), &weights(&expected));
            let weight = &optimizer.module().hidden.weight;
            assert_eq!(weight.base().into_data(), base().hidden.weight.to_data());
            assert_ne!(weight.val().into_data(), weight.base().into_data());
            Ok(weights(optimizer.module()))
        });
        same_on_all_ranks(results);
    }
}

#[test]
fn a_layer_can_be_frozen_and_thawed_between_steps() {
    fn train_hidden(network: Network, is_trained: bool) -> Network {
        Network { hidden: network.hidden.set_require_grad(is_trained), ..network }
    }
    let (mut expected, mut alone) = (Network::new(0), adamw());
    for (step, batch) in whole_batches().enumerate() {
        expected = train_hidden(expected, step >= 2);
        let gradients = expected.gradients(&batch);
        expected = alone.step(RATE, expected, gradients);
    }
    let ours = same_on_all_ranks(job(2, |comm| {
        let mut optimizer = distribute(&comm, adamw(), Strategy::new().sharded())?;
        for step in 0..4 {
            optimizer.map_module(|network| Ok(train_hidden(network, step >= 2)))?;
            train(&comm, &mut optimizer, step..step + 1)?;
        }
        Ok(weights(optimizer.module()))
    }));
    assert_close(&ours, &weights(&expected));
}

#[test]
fn a_module_that_cannot_be_trained_is_refused() {
    job(1, |comm| {
        let new =
            |network| DistributedOptimizer::new(&comm, "net", network, sgd(), Strategy::new());
        let error = new(Network::new(0).valid()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_mentions(error, &["\"net\"", "autodiff"]);

        let Network { hidden, output } = Network::new(0);
        let mut optimizer = new(Network { hidden: hidden.no_grad(), output })?;
        let thawed = optimizer.map_module(|network| Ok(network.unfreeze()));
        assert_mentions(thawed.unwrap_err(), &["hidden.weight", "frozen"]);
        let wider = optimizer.map_module(|_| Ok(Network::with_width(0, 6).no_grad()));
        assert_mentions(wider.unwrap_err(), &["hidden.weight", "shape"]);
        assert_eq!(weights(optimizer.module()), weights(&Network::new(0)));
        Ok(())
    });
}

#[test]
fn a_module_that_only_one_rank_replaces_fails_the_next_step() {
    let error = same_on_all_ranks(job(2, |comm| {
        let mut optimizer = distribute(&comm, adamw(), Strategy::new())?;
        train(&comm, &mut optimizer, 0..4)?;
        if comm.rank() == 1 {
            optimizer.map_module(|old| Ok(Network { hidden: Network::new(1).hidden, ..old }))?;
        }
        Ok(train(&comm, &mut optimizer, 4..5).unwrap_err().to_string())
    }));
    assert_mentions(error, &["/hidden.", "one value on rank 0, and another on rank 1"]);
}
