//! A model of plain f32 tensors, of which every rank holds a copy.

use std::collections::BTreeMap;
use std::ops::Index;

use super::agreement::check_same_shapes;
use super::data_parallel::DataParallel;
use super::epoch::{Participant, Sealed};
use super::front::{DType, Front, Parameter, share};
use super::parameters::{F32Parameters, Gradient, Weights};
use super::step::StepKind;
use super::{Checkpoint, Optimizer, SparseRows, StoredCheckpoint, Strategy};
use crate::error::error;
use crate::{Communicator, Result, Shaped};

/// The gradients of one batch, by the names of their parameters. If a name is given more than once,
/// its gradients add up.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Gradients(Vec<(String, Gradient)>);

impl Gradients {
    /// Makes an empty set of gradients.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a gradient that has a value for each weight of the parameter.
    pub fn dense(mut self, name: impl Into<String>, values: Vec<f32>) -> Self {
        self.0.push((name.into(), Gradient::Dense(values)));
        self
    }

    /// Adds a gradient for some rows of the parameter, where a row is an index on dimension 0. Only
    /// those rows are sent, and only those rows are updated.
    pub fn sparse(mut self, name: impl Into<String>, rows: SparseRows) -> Self {
        self.0.push((name.into(), Gradient::Sparse(rows)));
        self
    }
}

/// Named f32 parameters with their optimizer, kept the same on all ranks.
///
/// Index it with a name to read a parameter, as in `model["bias"]`.
#[doc(alias("DistributedDataParallel", "DDP", "DistributedOptimizer"))]
pub struct Replica(DataParallel<F32Parameters>);

impl Replica {
    /// Makes the model. All ranks must call this, and all start with the values of rank 0.
    ///
    /// `name` tells this model apart from other models and tables, in collectives and in
    /// checkpoints.
    pub fn new(
        comm: &Communicator,
        name: &str,
        parameters: impl IntoIterator<Item = (impl Into<String>, Shaped<Vec<f32>>)>,
        optimizer: Optimizer,
        strategy: Strategy,
    ) -> Result<Self> {
        optimizer.check()?;
        strategy.check()?;
        let mut given = BTreeMap::<String, _>::new();
        for (key, values) in parameters.into_iter().map(|(key, values)| (key.into(), values)) {
            if given.insert(key.clone(), values).is_some() {
                return Err(error!(InvalidArgument, "{name:?} has two parameters called {key:?}"));
            }
        }
        let shapes = given.iter().map(|(key, values)| (key.clone(), values.shape().into()));
        check_same_shapes(comm, name, shapes.collect())?;
        let mut tensors: Vec<_> = given.values_mut().collect();
        comm.grouped_broadcast(&format!("ringfuse.{name}"), &mut tensors, 0)?;

        let parameter = |(name, values): (String, Shaped<Vec<f32>>)| {
            let (shape, own) =
                (values.shape().into(), share(comm, &strategy, values.as_slice().len()));
            let parameter = Parameter { name, shape, dtype: DType::F32, is_trained: true };
            (parameter, Weights::new(values, own, &optimizer))
        };
        let (parameters, all) = given.into_iter().map(parameter).unzip();
        DataParallel::new(comm, name, parameters, F32Parameters { all, optimizer }, strategy)
            .map(Self)
    }

    /// Takes the gradients of one batch, and makes a step if the [`Strategy`] says that one is due.
    ///
    /// If only some ranks have a gradient for a parameter, it counts as zeros on the other ranks. A
    /// parameter for which no rank has a gradient is left alone. If a gradient does not fit its
    /// parameter, the call fails and changes nothing.
    pub fn step(&mut self, comm: &Communicator, gradients: Gradients) -> Result<()> {
        let (prefix, model) = (self.0.name(), &self.0.front);
        let mut sums: Vec<Option<Gradient>> = model.all.iter().map(|_| None).collect();
        for (name, gradient) in gradients.0 {
            let refuse =
                |why: &str| error!(InvalidArgument, "{prefix:?}, the gradient of {name:?}: {why}");
            let index = self.find(&name).ok_or_else(|| refuse("there is no such parameter"))?;
            model.all[index].check(&gradient).map_err(|why| refuse(&why))?;
            F32Parameters::accumulate(&mut sums[index], gradient)?;
        }
        self.0.step(comm, sums)
    }

    /// Iterates over the name and the values of each parameter, sorted by name.
    #[doc(alias("named_parameters", "state_dict"))]
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &[f32])> {
        let pairs = self.0.parameters().iter().zip(&self.0.front.all);
        pairs.map(|(parameter, weights)| (&parameter.name[..], &weights.values[..]))
    }

    /// Returns how many steps the ranks have made together. Under local SGD, it counts the outer
    /// steps.
    pub fn steps(&self) -> u64 {
        self.0.steps()
    }

    /// Sets the learning rate. Under local SGD, this is the rate of the inner optimizer.
    ///
    /// A step fails unless the ranks that have batches have the same rate. A rank in
    /// [`finish_epoch`](super::finish_epoch) takes that rate over.
    #[doc(alias("lr", "set_learning_rate"))]
    pub fn set_rate(&mut self, rate: f64) {
        self.0.front.optimizer.rate = rate;
    }

    /// Gives all ranks the weights, the optimizer state and the counters of rank `root`, and drops
    /// any accumulated gradients. Call it after [`Communicator::join`], with the last rank as the
    /// root.
    ///
    /// If the model is sharded, each rank keeps its own share of the optimizer state.
    #[doc(alias("broadcast_parameters", "broadcast_optimizer_state"))]
    pub fn broadcast(&mut self, comm: &Communicator, root: usize) -> Result<()> {
        self.0.broadcast(comm, root)?;
        let Strategy { period, is_sharded, .. } = *self.0.strategy();
        if period.is_some() {
            return Ok(());
        }
        let name = format!("ringfuse.{}", self.0.name());
        let (mut numbers, mut counters) = (Vec::new(), Vec::new());
        for Weights { values, state, updates, .. } in &mut self.0.front.all {
            numbers.push(values);
            numbers.extend((!is_sharded).then_some(state));
            counters.push(updates);
        }
        comm.grouped_broadcast(&name, &mut numbers, root)?;
        comm.grouped_broadcast(&name, &mut counters, root)
    }

    /// Adds the weights, the optimizer state and the counters to `checkpoint`. It fails in the
    /// middle of an accumulation, or of a period of local SGD.
    ///
    /// Under local SGD, it saves the outer optimizer and each rank's inner one.
    pub fn save<'a>(&'a self, checkpoint: &mut Checkpoint<'a>) -> Result<()> {
        self.0.save(checkpoint)
    }

    /// Restores what [`save`](Self::save) has saved. If the checkpoint does not fit this model, the
    /// call fails and changes nothing.
    #[doc(alias = "load_state_dict")]
    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        self.0.load(stored)
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.0.parameters().binary_search_by_key(&name, |parameter| &parameter.name).ok()
    }
}

/// Returns the values of the parameter with this name. Panics if there is no such parameter.
impl Index<&str> for Replica {
    type Output = [f32];

    fn index(&self, name: &str) -> &[f32] {
        let missing = || panic!("{:?} has no parameter {name:?}", self.0.name());
        &self.0.front.all[self.find(name).unwrap_or_else(missing)].values
    }
}

impl Participant for Replica {}

impl Sealed for Replica {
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
