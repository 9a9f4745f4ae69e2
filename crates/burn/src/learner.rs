//! A strategy for burn's own training loop, `SupervisedTraining`.
//!
//! burn lets a custom strategy replace the loop over the epochs. It keeps its own loop private, so
//! the order of the events below follows what burn's renderers and loggers expect of any strategy.

use std::sync::Arc;

use burn::module::ParamGroup;
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::train::train::WorkerFailure;
use burn::train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel,
    SupervisedLearningStrategy, SupervisedTrainingEventProcessor, TrainLoader, TrainingComponents,
    TrainingError, TrainingItem, TrainingStrategy, ValidLoader,
};
use ringfuse::training::front::{self, DataParallel, Sealed, StepKind};
use ringfuse::training::{Participant, Strategy, finish_epoch};
use ringfuse::{Communicator, ErrorKind, ReduceOp, Result};

use crate::dataset::Order;
use crate::model::{Model, Trainer};
use crate::parameters::{self, Parameter, Values};
use crate::{DistributedDataset, broadcast_module, records};

/// Makes burn's `SupervisedTraining` train on all ranks of `comm`. Pass the result to its
/// `with_training_strategy`. This function needs the `train` feature.
///
/// Build the training loader from `data`. Give all ranks the same settings, and give each rank a
/// directory of its own. Each rank validates on all the validation data.
/// The ranks start from the model of rank 0, and end each epoch with the same model.
///
/// If any rank is interrupted, stops early or fails, all ranks stop at the end of that epoch. An
/// error of ringfuse is returned in the `error` of burn's `LearningResult`.
#[doc(alias("Learner", "DDP"))]
pub fn training_strategy<M: LearnerModel, I>(
    comm: impl Into<Arc<Communicator>>,
    strategy: Strategy,
    data: &DistributedDataset<I>,
) -> TrainingStrategy<M> {
    let (comm, order) = (comm.into(), data.order.clone());
    TrainingStrategy::Custom(Arc::new(Distributed { comm, strategy, order }))
}

struct Distributed {
    comm: Arc<Communicator>,
    strategy: Strategy,
    order: Arc<Order>,
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Distributed {
    fn fit(
        &self,
        mut parts: TrainingComponents<M>,
        learner: Learner<M>,
        training: TrainLoader<M>,
        validation: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let (comm, mut model) = (&*self.comm, learner.model());
        let outcome = self.start(&parts, learner, training.num_items()).and_then(|mut learner| {
            let device = model.devices().swap_remove(0);
            let training = training.to_device(&device);
            // A loader that shuffles too goes on with the random numbers at which it has stopped.
            (1..first_epoch).for_each(|_| drop(training.iter()));
            let validation = validation.to_device(&device.inner());
            let epochs = first_epoch..=parts.num_epochs;
            let mut run =
                Run { comm, order: &self.order, parts: &mut parts, learner: &mut learner };
            let outcome = run.epochs(epochs, &training, &validation);
            model = learner.0.front.trainer.model();
            outcome
        });
        if let Err(error) = outcome {
            // burn has no kind of error for a custom strategy. This is the one that its own strategies
            // for several devices use.
            let failure = WorkerFailure { device_id: comm.rank(), message: error.to_string() };
            parts.interrupter.fail(TrainingError::Workers(vec![failure]));
        }
        (model, parts.event_processor)
    }
}

impl Distributed {
    /// Checks the settings, and gives all ranks the model of rank 0.
    fn start<M: LearnerModel>(
        &self,
        parts: &TrainingComponents<M>,
        mut learner: Learner<M>,
        items: usize,
    ) -> Result<DistributedLearner<M>> {
        let has_checkpointer = parts.checkpointer.is_some();
        let resumed = parts.checkpoint.unwrap_or(0);
        let settings = [
            ("the number of items in the training data", self.order.len as u64),
            ("the seed of the training data", self.order.seed),
            ("the number of epochs", parts.num_epochs as u64),
            ("the epoch of the checkpoint to resume from", resumed as u64),
            (
                "the number of checkpointers to resume from",
                (resumed > 0 && has_checkpointer).into(),
            ),
        ];
        for (what, own) in settings {
            let all = self.comm.allgather("ringfuse.learner settings", &[own])?;
            let all = all.as_slice();
            if let Some(rank) = all.iter().position(|&other| other != all[0]) {
                let message =
                    format!("{what} is {} on rank 0 but {} on rank {rank}", all[0], all[rank]);
                return Err(front::error(ErrorKind::Mismatch, &message));
            }
        }
        self.order.set_epoch(&self.comm, resumed + 1);
        if on_any_rank(&self.comm, items != self.order.with_own(<[_]>::len))? {
            let message = "the training loader does not have this rank's items. Build it from the \
                           DistributedDataset, and make that on the communicator of training_strategy";
            return Err(front::error(ErrorKind::InvalidArgument, message));
        }
        broadcast_learner(&self.comm, &mut learner)?;
        let mut model = Model::distribute(&self.comm, "learner", learner, self.strategy)?;
        if model.front.owners.is_some() && on_any_rank(&self.comm, has_checkpointer)? {
            let message = "burn's checkpointers cannot save a sharded optimizer. Remove them or `sharded`, \
                           or write the loop with a DistributedOptimizer, which can be saved";
            return Err(front::error(ErrorKind::InvalidArgument, message));
        }
        let outcome = self.resume(parts, &mut model);
        if on_any_rank(&self.comm, outcome.is_err())? {
            outcome?;
            let message = "another rank cannot load its checkpoint, and its result has the reason";
            return Err(front::error(ErrorKind::Checkpoint, message));
        }
        Ok(DistributedLearner(model))
    }

    /// Checks what burn has loaded from a checkpoint, if anything, and loads the rest.
    fn resume<M: LearnerModel>(
        &self,
        parts: &TrainingComponents<M>,
        model: &mut DataParallel<Model<Learner<M>>>,
    ) -> Result<()> {
        let (Some(checkpointer), Some(epoch)) = (&parts.checkpointer, parts.checkpoint) else {
            return Ok(());
        };
        let (Model { trainer, parameters, .. }, store) = (&model.front, &parts.event_store);
        records::check_ids(trainer, parameters, store)?;
        if front::is_local_sgd(&self.strategy) {
            let outer =
                records::outer_state(&self.comm, checkpointer, trainer.model(), epoch, store)?;
            model.set_outer_state(&outer)?;
        }
        Ok(())
    }
}

/// One rank's run of the training loop.
struct Run<'a, M: LearnerModel> {
    comm: &'a Communicator,
    order: &'a Order,
    parts: &'a mut TrainingComponents<M>,
    learner: &'a mut DistributedLearner<M>,
}

impl<M: LearnerModel> Run<'_, M> {
    fn epochs(
        &mut self,
        epochs: std::ops::RangeInclusive<usize>,
        training: &TrainLoader<M>,
        validation: &ValidLoader<M>,
    ) -> Result<()> {
        for epoch in epochs {
            self.order.set_epoch(self.comm, epoch);
            self.train(epoch, training)?;
            if self.is_interrupted()? {
                break;
            }
            self.validate(epoch, validation);
            let TrainingComponents { interrupter, event_processor: events, .. } = self.parts;
            interrupter.fail_on_error(events.process_train(LearnerEvent::EndEpoch(epoch)));
            // The checkpointer and early stopping read this epoch's metrics.
            interrupter.fail_on_error(events.flush());
            if self.is_interrupted()? {
                break;
            }
            let TrainingComponents { checkpointer, early_stopping, event_store, .. } = self.parts;
            if let Some(checkpointer) = checkpointer {
                let (learner, outer) =
                    (&self.learner.0.front.trainer, self.learner.0.outer_state());
                let add = |outer| records::with_outer_state(self.comm, learner, outer, event_store);
                let stand_in = outer.map(add).transpose()?;
                checkpointer.checkpoint(stand_in.as_ref().unwrap_or(learner), epoch, event_store);
            }
            let stops =
                early_stopping.as_mut().is_some_and(|it| it.should_stop(epoch, event_store));
            if on_any_rank(self.comm, stops)? {
                break;
            }
        }
        Ok(())
    }

    fn train(&mut self, epoch: usize, loader: &TrainLoader<M>) -> Result<()> {
        let TrainingComponents { interrupter, event_processor: events, .. } = self.parts;
        let start =
            LearnerEvent::StartSplit { epoch_number: epoch, total_items: loader.num_items() };
        interrupter.fail_on_error(events.process_train(start));
        let (mut batches, mut iteration) = (loader.iter(), 0);
        // As in burn's own strategies, `grads_accumulation` sums gradients and does not average them.
        let (mut sum, terms) =
            (GradientsAccumulator::new(), self.parts.grad_accumulation.unwrap_or(1));
        while !interrupter.should_stop()
            && let Some(batch) = batches.next()
            && let Ok(batch) = batch.map_err(|error| interrupter.fail(error))
        {
            iteration += 1;
            let (model, progress) = (&mut self.learner.0, batches.progress());
            let output = model.front.trainer.train_step(batch);
            sum.accumulate(&model.front.trainer.model(), output.grads);
            if iteration % terms == 0 || progress.is_completed() {
                model.step(self.comm, model.front.by_index(sum.grads()))?;
            }
            let rate = model.front.trainer.lr_current();
            let item = TrainingItem::new(output.item, progress, Some(iteration), Some(rate));
            interrupter.fail_on_error(events.process_train(LearnerEvent::ProcessedItem(item)));
        }
        finish_epoch(self.comm, &mut [self.learner])?;
        // Under local SGD, a rank with fewer batches makes fewer steps, and its scheduler would fall behind.
        let model = &mut self.learner.0.front;
        let own = model.updates;
        self.comm.allreduce("ringfuse.learner steps", &mut model.updates, ReduceOp::Max)?;
        (own..model.updates).for_each(|_| model.trainer.lr_step());
        interrupter.fail_on_error(events.process_train(LearnerEvent::EndSplit(epoch)));
        // Each rank has updated its running statistics alone.
        parameters::flush_running_statistics(&model.trainer.model());
        let untrained = model.parameters.iter().enumerate().filter(|(_, it)| !it.plain.is_trained);
        let roots = untrained.map(|(index, _)| (index, 0));
        let (name, module) = ("ringfuse.learner statistics", model.trainer.model());
        let values =
            crate::broadcast::from_roots(self.comm, name, &module, &model.parameters, roots)?;
        model.trainer.replace(&model.parameters, values);
        Ok(())
    }

    fn validate(&mut self, epoch: usize, loader: &ValidLoader<M>) {
        let TrainingComponents { interrupter, event_processor: events, .. } = self.parts;
        let start =
            LearnerEvent::StartSplit { epoch_number: epoch, total_items: loader.num_items() };
        interrupter.fail_on_error(events.process_valid(start));
        let model = self.learner.0.front.trainer.model().valid();
        let (mut batches, mut iteration) = (loader.iter(), 0);
        while !interrupter.should_stop()
            && let Some(batch) = batches.next()
            && let Ok(batch) = batch.map_err(|error| interrupter.fail(error))
        {
            iteration += 1;
            let output = InferenceStep::step(&model, batch);
            let item = TrainingItem::new(output, batches.progress(), Some(iteration), None);
            interrupter.fail_on_error(events.process_valid(LearnerEvent::ProcessedItem(item)));
        }
        interrupter.fail_on_error(events.process_valid(LearnerEvent::EndSplit(epoch)));
    }

    /// Whether any rank has been interrupted or has failed. If one has failed, this is an error on
    /// the other ranks.
    fn is_interrupted(&self) -> Result<bool> {
        const STOPPED: u8 = 1;
        const FAILED: u8 = 2;
        let interrupter = &self.parts.interrupter;
        let own =
            if interrupter.error().is_some() { FAILED } else { interrupter.should_stop().into() };
        let all = self.comm.allgather("ringfuse.learner interruptions", &[own])?;
        let first = |state| all.as_slice().iter().position(|&other| other == state);
        match (first(FAILED), first(STOPPED)) {
            (Some(rank), _) if own != FAILED => {
                let message =
                    format!("the training has failed on rank {rank}, whose result has the reason");
                return Err(front::error(ErrorKind::PeerLost, &message));
            }
            (None, Some(rank)) if own != STOPPED => {
                interrupter.stop(Some(&format!("rank {rank} was interrupted")));
            }
            (None, None) => return Ok(false),
            _ => {}
        }
        Ok(true)
    }
}

fn on_any_rank(comm: &Communicator, own: bool) -> Result<bool> {
    let mut any = u8::from(own);
    comm.allreduce("ringfuse.learner decision", &mut any, ReduceOp::Max)?;
    Ok(any > 0)
}

fn broadcast_learner<M: LearnerModel>(comm: &Communicator, learner: &mut Learner<M>) -> Result<()> {
    let mut module = learner.model();
    broadcast_module(comm, &mut module, 0)?;
    learner.load_model(module.into_record());
    Ok(())
}

impl<M: LearnerModel> Trainer for Learner<M> {
    type Module = M;

    fn module(&self) -> M {
        self.model()
    }

    /// A learner takes new weights only as a record.
    fn replace(&mut self, parameters: &[Parameter], values: Values) {
        let changed =
            ParamGroup::from_ids(values.keys().map(|&index| parameters[index].id).collect());
        let record = parameters::replace(self.model(), values).into_record_group(changed);
        self.load_model(record.allow_partial(true));
    }

    /// The rates come from the learner's scheduler, which advances in every step. The
    /// rates that the toolkit holds are all 0, so there is at most one group.
    fn step(&mut self, mut gradients: Vec<(f64, GradientsParams)>) {
        self.lr_step();
        self.optimizer_step(gradients.pop().unwrap_or_default().1);
    }
}

struct DistributedLearner<M: LearnerModel>(DataParallel<Model<Learner<M>>>);

impl<M: LearnerModel> Participant for DistributedLearner<M> {}

impl<M: LearnerModel> Sealed for DistributedLearner<M> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn has_unsent_work(&self) -> bool {
        self.0.has_unsent_work()
    }

    fn take_part(&mut self, comm: &Communicator, _: StepKind) -> Result<()> {
        self.0.take_part(comm)
    }
}
