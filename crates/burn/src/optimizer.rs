//! The distributed optimizer, for training loops that users write themselves.

use std::fmt;

use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;
use ringfuse::training::front::{self, DataParallel, Sealed, StepKind};
use ringfuse::training::{Checkpoint, Participant, StoredCheckpoint, Strategy};
use ringfuse::{Communicator, ErrorKind, Result};

use crate::broadcast_module;
use crate::model::Model;
use crate::owned::Owned;
use crate::parameters::{self, Parameter};

/// Wraps a module and any of burn's optimizers, so that the optimizer steps on the gradients
/// averaged over all ranks.
///
/// It holds the module, because a rank in [`finish_epoch`](ringfuse::training::finish_epoch) goes on
/// applying the updates of the other ranks.
#[doc(alias("DistributedDataParallel", "DDP", "ZeroRedundancyOptimizer"))]
pub struct DistributedOptimizer<M: Module>(DataParallel<Model<Owned<M>>>);

impl<M: Module> DistributedOptimizer<M> {
    /// All ranks must call this, with optimizers that have the same settings. All ranks start with the
    /// parameters of rank 0. Only the parameters that require a gradient now are ever trained.
    ///
    /// `name` tells this model apart from other models and tables, in collectives and in
    /// checkpoints.
    pub fn new(
        comm: &Communicator,
        name: &str,
        mut module: M,
        optimizer: ModuleOptimizer,
        strategy: Strategy,
    ) -> Result<Self> {
        broadcast_module(comm, &mut module, 0)?;
        Model::distribute(comm, name, Owned::new(module, optimizer), strategy).map(Self)
    }

    /// Returns the module with its current weights.
    pub fn module(&self) -> &M {
        self.0.front.trainer.get()
    }

    /// Takes the gradients of one batch, and makes a step if the [`Strategy`] says that one is due.
    /// `rate` is a learning rate, or what one of burn's schedulers gives for groups of parameters.
    ///
    /// If only some ranks have a gradient for a parameter, it counts as zeros on the other ranks. If
    /// no rank has one, the wrapped optimizer gets none either.
    pub fn step(
        &mut self,
        comm: &Communicator,
        rate: impl Into<ModuleLearningRate>,
        gradients: GradientsParams,
    ) -> Result<()> {
        let (model, rate) = (&mut self.0.front, rate.into());
        for (slot, Parameter { id, plain, .. }) in model.rates.iter_mut().zip(&model.parameters) {
            *slot = rate.lr_from_param(*id, Some(&plain.name));
        }
        let gradients = model.by_index(gradients);
        self.0.step(comm, gradients)
    }

    /// Computes the gradients of `loss`, and passes them to [`step`](Self::step).
    pub fn backward_step(
        &mut self,
        comm: &Communicator,
        rate: impl Into<ModuleLearningRate>,
        loss: Tensor<1>,
    ) -> Result<()> {
        self.step(comm, rate, GradientsParams::from_grads(loss.backward(), self.module()))
    }

    /// Returns how many steps the ranks have made together. Under local SGD, it counts the outer
    /// steps.
    pub fn steps(&self) -> u64 {
        self.0.steps()
    }

    /// Replaces the module with what `change` makes of it, for example to freeze a layer or to
    /// [broadcast](broadcast_module) the running statistics. All ranks must make the same change at
    /// the same step.
    ///
    /// The parameters must keep their paths, shapes and types, and one that was frozen when the
    /// optimizer was made must stay frozen. If they do not, or if `change` fails, the call fails and the
    /// optimizer keeps its module.
    #[doc(alias = "module_mut")]
    pub fn map_module(&mut self, change: impl FnOnce(M) -> Result<M>) -> Result<()> {
        let module = change(self.module().clone())?;
        let (mut new, old) = (parameters::list(&module)?, &self.0.front.parameters);
        let refuse = |why: String| {
            let message =
                format!("map_module on {:?}: {why}. Make a new optimizer instead", self.0.name());
            Err(front::error(ErrorKind::InvalidArgument, &message))
        };
        if new.len() != old.len() {
            return refuse(format!(
                "the module had {} parameters and now has {}",
                old.len(),
                new.len()
            ));
        }
        for (Parameter { plain: new, .. }, Parameter { plain: old, .. }) in new.iter_mut().zip(old)
        {
            if (&new.name, &new.shape, new.dtype) != (&old.name, &old.shape, old.dtype) {
                return refuse(format!("{:?} has changed its path, shape or type", old.name));
            }
            if new.is_trained && !old.is_trained {
                return refuse(format!("{:?} was frozen when the optimizer was made", old.name));
            }
            new.is_trained = old.is_trained;
        }
        self.0.front.parameters = new;
        self.0.front.trainer.set(module);
        self.0.note_new_weights();
        Ok(())
    }

    /// Adds the parameters, the optimizer state and the counters to `checkpoint`. It fails in the
    /// middle of an accumulation, or of a period of local SGD.
    ///
    /// Under local SGD, it saves the outer optimizer and each rank's wrapped one.
    #[doc(alias("state_dict", "to_record"))]
    pub fn save<'a>(&'a self, checkpoint: &mut Checkpoint<'a>) -> Result<()> {
        parameters::flush_running_statistics(self.module());
        let saved = self.0.save(checkpoint);
        self.0.front.end_save();
        saved
    }

    /// Restores what [`save`](Self::save) has saved, on any number of ranks, sharded or not. If the
    /// checkpoint does not fit this module and this optimizer, the call fails and changes nothing.
    #[doc(alias("load_state_dict", "load_record"))]
    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        parameters::flush_running_statistics(self.module());
        let loaded = self.0.load(stored);
        self.0.front.end_load(loaded)
    }
}

impl<M: Module> Participant for DistributedOptimizer<M> {}

impl<M: Module> Sealed for DistributedOptimizer<M> {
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

impl<M: Module> fmt::Debug for DistributedOptimizer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("DistributedOptimizer");
        fields.field("name", &self.0.name()).field("steps", &self.steps()).finish_non_exhaustive()
    }
}
