use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::{ModuleLrScheduler, ModuleLrSchedulerConfig};
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn::module::{Module, ParamGroup};
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{GradientsAccumulator, SgdConfig};
use burn::tensor::Device;
use burn::train::metric::LossMetric;
use burn::train::metric::store::EventStoreClient;
use burn::train::{
    EarlyStoppingStrategy, InferenceStep, Learner, LearningResult, RegressionOutput,
    SupervisedTraining, TrainLoader, TrainOutput, TrainStep,
};
use ringfuse::Communicator;
use ringfuse::training::{Sampler, Strategy};
use ringfuse_burn::{DistributedDataset, training_strategy};

use crate::model::{Network, RATE, adamw, device, noise, weights};
use crate::{assert_close, assert_mentions, job, same_on_all_ranks};

/// The network, and running statistics that follow its samples.
#[derive(Module, Debug)]
struct Tracked {
    network: Network,
    norm: BatchNorm,
}

impl InferenceStep for Tracked {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, samples: Vec<usize>) -> RegressionOutput {
        let data = noise(&samples, 3, &self.norm.gamma.device());
        RegressionOutput::new(self.network.loss(&samples), self.norm.forward(data.clone()), data)
    }
}

impl TrainStep for Tracked {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, samples: Vec<usize>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, samples);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// Passes the samples on, and records them.
#[derive(Clone, Default)]
struct Numbers(Arc<Mutex<Vec<usize>>>);

impl Batcher<usize, Vec<usize>> for Numbers {
    fn batch(&self, samples: Vec<usize>, _: &Device) -> Vec<usize> {
        self.0.lock().unwrap().extend(&samples);
        samples
    }
}

/// Returns the batches of one process that does what two ranks do with batches of 1.
fn combined(epoch: usize) -> Vec<Vec<usize>> {
    let order = Sampler::new(5).seed(SEED).shard(&ringfuse::init().unwrap(), epoch as u64);
    order.chunks(2).map(Vec::from).collect()
}

fn numbers(len: usize) -> InMemDataset<usize> {
    InMemDataset::new((0..len).collect())
}

const SEED: u64 = 3;
const DECAY: f64 = 0.8;

type Training = SupervisedTraining<Tracked>;

/// Trains for 3 epochs on 5 samples, unless `configure` says otherwise.
fn fit(
    comm: Communicator,
    folder: &Path,
    strategy: Strategy,
    configure: impl FnOnce(Training) -> Training,
) -> LearningResult<Tracked> {
    let scheduler = ExponentialLrSchedulerConfig::new(RATE, DECAY).init().unwrap();
    fit_with(comm, folder, strategy, scheduler, configure)
}

fn fit_with(
    comm: Communicator,
    folder: &Path,
    strategy: Strategy,
    scheduler: impl Into<ModuleLrScheduler>,
    configure: impl FnOnce(Training) -> Training,
) -> LearningResult<Tracked> {
    let (data, rank) = (DistributedDataset::new(&comm, numbers(5), SEED), comm.rank());
    let loader = DataLoaderBuilder::new(Numbers::default()).build(data.clone());
    let training = training(&folder.join(rank.to_string()), loader)
        .with_training_strategy(training_strategy(comm, strategy, &data));
    configure(training).launch(Learner::new(tracked(rank), adamw(), scheduler))
}

fn tracked(seed: usize) -> Tracked {
    Tracked { network: Network::new(seed), norm: BatchNormConfig::new(3).init(&device()) }
}

fn training(directory: &Path, loader: TrainLoader<Tracked>) -> Training {
    let validation = DataLoaderBuilder::new(Numbers::default()).build(numbers(5));
    SupervisedTraining::new(directory, loader, validation)
        .with_application_logger(None)
        .metric_valid_numeric(LossMetric::new())
        .num_epochs(3)
}

fn two_ranks<T: Send + 'static>(
    folder: &tempfile::TempDir,
    body: impl Fn(Communicator, &Path) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let path = PathBuf::from(folder.path());
    job(2, move |comm| Ok(body(comm, &path)))
}

/// Checks that all ranks have the same model, and returns the weights of its network.
fn trained(
    folder: &tempfile::TempDir,
    body: impl Fn(Communicator, &Path) -> LearningResult<Tracked> + Send + Sync + 'static,
) -> Vec<f32> {
    let results = two_ranks(folder, move |comm, folder| {
        let LearningResult { model, error, .. } = body(comm, folder);
        assert!(error.is_none(), "{error:?}");
        (weights(&model.network), weights(&model.norm))
    });
    same_on_all_ranks(results).0
}

/// Trains in one process. Each step is on the sum of the gradients of some batches.
fn expected(steps: impl IntoIterator<Item = Vec<Vec<usize>>>) -> Vec<f32> {
    let (mut network, mut optimizer) = (Network::new(0), adamw());
    for (step, batches) in steps.into_iter().enumerate() {
        let mut sum = GradientsAccumulator::new();
        for batch in batches {
            sum.accumulate(&network, network.gradients(&batch));
        }
        network = optimizer.step(RATE * DECAY.powi(step as i32), network, sum.grads());
    }
    weights(&network)
}

fn expected_after(epochs: usize) -> Vec<f32> {
    expected((1..=epochs).flat_map(combined).map(|batch| vec![batch]))
}

fn folder() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}

#[test]
fn burns_loop_on_uneven_shards_matches_one_process_with_the_combined_batch() {
    for strategy in [Strategy::new(), Strategy::new().sharded()] {
        let ours = trained(&folder(), move |comm, folder| fit(comm, folder, strategy, |it| it));
        assert_close(&ours, &expected_after(3));
    }
}

#[test]
fn burns_own_accumulation_sums_each_ranks_gradients() {
    let ours = trained(&folder(), |comm, folder| {
        fit(comm, folder, Strategy::new(), |it| it.num_epochs(1).grads_accumulation(2))
    });
    assert_close(&ours, &expected(combined(1).chunks(2).map(Vec::from)));
}

#[test]
fn local_sgd_ends_each_epoch_with_one_model_that_has_learned() {
    let results = two_ranks(&folder(), |comm, folder| {
        let model = fit(comm, folder, Strategy::new().local_sgd(2), |it| it).model;
        (weights(&model), model.network.loss(&[0, 1, 2, 3, 4]).into_scalar::<f32>())
    });
    let first_loss: f32 = Network::new(0).loss(&[0, 1, 2, 3, 4]).into_scalar();
    assert!(same_on_all_ranks(results).1 < 0.8 * first_loss);
}

#[test]
fn training_goes_on_from_burns_own_checkpoints() {
    let folder = folder();
    let run = |configure: fn(Training) -> Training| {
        trained(&folder, move |comm, folder| {
            fit(comm, folder, Strategy::new(), |it| configure(it.with_default_checkpointers()))
        })
    };
    run(|it| it.num_epochs(2));
    assert_close(&run(|it| it.checkpoint(2)), &expected_after(3));
}

#[test]
fn each_epoch_deals_all_of_a_sorted_data_set_to_the_ranks_anew() {
    for workers in [0, 2] {
        let seen = two_ranks(&folder(), move |comm, folder| {
            let (data, seen) = (DistributedDataset::new(&comm, numbers(40), 0), Numbers::default());
            let builder = DataLoaderBuilder::new(seen.clone()).batch_size(10).num_workers(workers);
            training(&folder.join(comm.rank().to_string()), builder.build(data.clone()))
                .with_training_strategy(training_strategy(comm, Strategy::new(), &data))
                .launch(Learner::new(tracked(0), adamw(), RATE));
            let seen = seen.0.lock().unwrap();
            Vec::from_iter(seen.chunks(20).map(|epoch| BTreeSet::from_iter(epoch.to_vec())))
        });
        assert_eq!(BTreeSet::from_iter(&seen[0]).len(), 3, "each epoch has other items");
        for (first, second) in seen[0].iter().zip(&seen[1]) {
            assert!(first.union(second).copied().eq(0..40));
            assert_eq!(BTreeSet::from_iter(first.iter().map(|item| item / 10)).len(), 4);
        }
    }
}

#[test]
fn a_loader_of_all_the_data_and_seeds_that_differ_are_refused() {
    for (seeds, reason) in [([0, 0], "Build it from"), ([0, 1], "0 on rank 0 but 1 on rank 1")] {
        two_ranks(&folder(), move |comm, folder| {
            let data = DistributedDataset::new(&comm, numbers(4), seeds[comm.rank()]);
            let loader = DataLoaderBuilder::new(Numbers::default()).build(numbers(4));
            let result = training(&folder.join(comm.rank().to_string()), loader)
                .with_training_strategy(training_strategy(comm, Strategy::new(), &data))
                .launch(Learner::new(tracked(0), adamw(), RATE));
            assert_mentions(result.error.unwrap(), &[reason]);
        });
    }
}

/// Trains with burn's checkpointers, with a loader that shuffles too, and with a group of parameters that
/// has an optimizer and a scheduler of its own.
fn fit_in_groups(
    comm: Communicator,
    directory: &Path,
    strategy: Strategy,
    configure: fn(Training) -> Training,
) -> LearningResult<Tracked> {
    let (data, biases) =
        (DistributedDataset::new(&comm, numbers(7), SEED), ParamGroup::from_predicate("bias"));
    let momentum = SgdConfig::new().with_momentum(Some(MomentumConfig::new())).build();
    let decay = |factor| ExponentialLrSchedulerConfig::new(RATE, factor);
    let optimizer = adamw().with_group(biases.clone(), momentum, None);
    let scheduler = ModuleLrSchedulerConfig::new(decay(DECAY).into());
    let scheduler = scheduler.with_group(biases, decay(0.9)).init().unwrap();
    let loader = DataLoaderBuilder::new(Numbers::default()).shuffle(5).build(data.clone());
    let training = training(directory, loader)
        .with_default_checkpointers()
        .with_training_strategy(training_strategy(comm, strategy, &data));
    configure(training).launch(Learner::new(tracked(0), optimizer, scheduler))
}

#[test]
fn under_local_sgd_burns_checkpoints_resume_with_the_bits_of_an_unbroken_run() {
    let outer = Strategy::new().local_sgd(2).outer_momentum(0.9);
    for strategy in [Strategy::new().local_sgd(2), outer, outer.outer_overlap().outer_8_bit()] {
        let run = |folder: &tempfile::TempDir, configure| {
            trained(folder, move |comm, folder| {
                let directory = folder.join(comm.rank().to_string());
                fit_in_groups(comm, &directory, strategy, configure)
            })
        };
        let broken = folder();
        run(&broken, |it| it.num_epochs(1));
        run(&broken, |it| it.checkpoint(1).num_epochs(2));
        assert_eq!(run(&broken, |it| it.checkpoint(2)), run(&folder(), |it| it), "{strategy:?}");
    }
}

#[test]
fn under_local_sgd_a_rank_does_not_resume_from_the_checkpoint_of_another() {
    let (folder, strategy) = (folder(), Strategy::new().local_sgd(2));
    trained(&folder, move |comm, folder| {
        let directory = folder.join(comm.rank().to_string());
        fit_in_groups(comm, &directory, strategy, |it| it.num_epochs(1))
    });
    let errors = two_ranks(&folder, move |comm, folder| {
        let result = fit_in_groups(comm, &folder.join("0"), strategy, |it| it.checkpoint(1));
        result.error.unwrap().to_string()
    });
    assert_mentions(&errors[0], &["another rank cannot load"]);
    assert_mentions(&errors[1], &["that rank 0 of 2 has saved", "a directory of its own"]);
}

#[test]
fn the_model_of_one_rank_does_not_resume_with_the_optimizer_of_another() {
    let folder = folder();
    let fit = |comm, folder: &Path, configure: fn(Training) -> Training| {
        fit(comm, folder, Strategy::new(), |it| configure(it.with_default_checkpointers()))
    };
    trained(&folder, move |comm, folder| fit(comm, folder, |it| it.num_epochs(1)));
    let optimizer = |rank: &str| folder.path().join(rank).join("checkpoint/optim-1.bpk");
    std::fs::copy(optimizer("1"), optimizer("0")).unwrap();
    let errors = two_ranks(&folder, move |comm, folder| {
        fit(comm, folder, |it| it.checkpoint(1)).error.unwrap().to_string()
    });
    assert_mentions(&errors[0], &["different ranks", "a directory of its own"]);
    assert_mentions(&errors[1], &["another rank cannot load"]);
}

#[test]
fn all_ranks_stop_when_one_stops_early() {
    #[derive(Clone)]
    struct StopAfter(usize);
    impl EarlyStoppingStrategy for StopAfter {
        fn should_stop(&mut self, epoch: usize, _: &EventStoreClient) -> bool {
            epoch >= self.0
        }
    }
    let ours = trained(&folder(), |comm, folder| {
        let last = StopAfter(3 - comm.rank());
        fit(comm, folder, Strategy::new(), |it| it.early_stopping(last))
    });
    assert_close(&ours, &expected_after(2));
}

#[test]
fn all_ranks_stop_after_the_epoch_in_which_one_is_interrupted() {
    let ours = trained(&folder(), |comm, folder| {
        let rank = comm.rank();
        let result = fit(comm, folder, Strategy::new(), |training| {
            if rank == 0 {
                training.interrupter().stop(Some("rank 0 has had enough"));
            }
            training
        });
        assert_mentions(result.interrupted.clone().unwrap().reason.unwrap(), &["rank 0"]);
        result
    });
    assert_close(&ours, &expected(combined(1)[..2].iter().map(|both| vec![vec![both[1]]])));
}

#[test]
fn a_failure_on_one_rank_is_an_error_on_all() {
    let errors = two_ranks(&folder(), |comm, folder| {
        let rank = comm.rank();
        let result = fit(comm, folder, Strategy::new(), |training| {
            if rank == 1 {
                let why =
                    burn::train::checkpoint::CheckpointerError::Unknown("the disk is full".into());
                training.interrupter().fail(why);
            }
            training
        });
        result.error.unwrap().to_string()
    });
    assert_mentions(&errors[0], &["failed on rank 1"]);
    assert_mentions(&errors[1], &["the disk is full"]);
}

#[test]
fn settings_that_cannot_work_are_refused_on_all_ranks() {
    let errors = two_ranks(&folder(), |comm, folder| {
        let epochs = 1 + comm.rank();
        fit(comm, folder, Strategy::new(), |it| it.num_epochs(epochs)).error.unwrap().to_string()
    });
    errors
        .iter()
        .for_each(|error| assert_mentions(error, &["epochs is 1 on rank 0 but 2 on rank 1"]));

    let errors = two_ranks(&folder(), |comm, folder| {
        let result =
            fit(comm, folder, Strategy::new().sharded(), Training::with_default_checkpointers);
        result.error.unwrap().to_string()
    });
    errors.iter().for_each(|error| assert_mentions(error, &["checkpointers", "sharded"]));
}

#[test]
fn under_local_sgd_the_scheduler_of_a_rank_with_fewer_batches_keeps_up() {
    #[derive(Clone, Default)]
    struct Counting(Arc<AtomicUsize>);
    impl LrScheduler for Counting {
        fn step(&mut self) -> f64 {
            self.0.fetch_add(1, Relaxed);
            RATE
        }

        fn to_record(&self) -> LrSchedulerRecord {
            LrSchedulerRecord::default()
        }

        fn load_record(&mut self, _: LrSchedulerRecord) {}
    }
    let steps = two_ranks(&folder(), |comm, folder| {
        let scheduler = Counting::default();
        fit_with(comm, folder, Strategy::new().local_sgd(2), scheduler.clone(), |it| it);
        scheduler.0.load(Relaxed)
    });
    // In each of the 3 epochs, one rank has 2 batches and the other has 3.
    assert_eq!(steps, [9, 9]);
}
