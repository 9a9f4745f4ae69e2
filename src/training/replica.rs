//! A model of plain f32 tensors that every rank holds a copy of.

use std::ops::Index;

use super::epoch::{Exchange, Follower, Participant};
use super::parameters::{Gradient, Parameter, Parameters, Weights};
use super::stepper::{Model, Stepper};
use super::{Checkpoint, Optimizer, SparseRows, StoredCheckpoint, Strategy, named};
use crate::error::error;
use crate::{Communicator, Result, Shaped};

/// The gradients of one batch, by the names of their parameters. Those of one name add up.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Gradients(Vec<(String, Gradient)>);

impl Gradients {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a value for each weight.
    pub fn dense(mut self, name: impl Into<String>, values: Vec<f32>) -> Self {
        self.0.push((name.into(), Gradient::Dense(values)));
        self
    }

    /// Adds some rows of dimension 0. Only those travel, and only those are updated.
    pub fn sparse(mut self, name: impl Into<String>, rows: SparseRows) -> Self {
        self.0.push((name.into(), Gradient::Sparse(rows)));
        self
    }
}

/// Named parameters with their optimizer, kept the same on all ranks. Index it by name to read them.
pub struct Replica(Stepper<Parameters>);

impl Replica {
    /// All ranks call this, and start from the parameters of rank 0. `name` tells it from other
    /// models and tables, also in checkpoints.
    pub fn new(
        comm: &Communicator,
        name: &str,
        parameters: impl IntoIterator<Item = (impl Into<String>, Shaped<Vec<f32>>)>,
        optimizer: Optimizer,
        strategy: Strategy,
    ) -> Result<Self> {
        optimizer.check()?;
        let outer = strategy.check()?;
        let mut given: Vec<(String, _)> =
            parameters.into_iter().map(|(name, values)| (name.into(), values)).collect();
        given.sort_by(|a, b| a.0.cmp(&b.0));
        if let Some(pair) = given.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(error!(
                InvalidArgument,
                "{name:?} has two parameters called {:?}", pair[0].0
            ));
        }
        named::check_same(
            comm,
            name,
            given.iter().map(|(name, values)| (name.clone(), values.shape().into())).collect(),
        )?;
        let mut tensors: Vec<_> = given.iter_mut().map(|(_, values)| values).collect();
        comm.grouped_broadcast(&format!("ringfuse.{name}"), &mut tensors, 0)?;

        let parameter = |(name, values): (String, Shaped<Vec<f32>>)| Parameter {
            name,
            shape: values.shape().into(),
            shared: outer.map(|outer| Weights::new(values.as_slice().into(), &outer)),
            own: Weights::new(values.into_inner(), &optimizer),
        };
        let all = given.into_iter().map(parameter).collect();
        Ok(Self(Stepper::new(name, Parameters { all, optimizer, outer }, strategy)))
    }

    /// Takes one batch's gradients, and makes a step when the [`Strategy`] says so.
    ///
    /// A gradient that only some ranks have counts as zeros on the others. A parameter for which no
    /// rank has one is left alone. Gradients that do not fit are refused, and change nothing.
    pub fn step(&mut self, comm: &Communicator, gradients: Gradients) -> Result<()> {
        let Stepper { name: owner, model, .. } = &self.0;
        let mut sums: Vec<Option<Gradient>> = model.all.iter().map(|_| None).collect();
        for (name, gradient) in gradients.0 {
            let refuse =
                |why: String| error!(InvalidArgument, "{owner:?}, the gradient of {name:?}: {why}");
            let index =
                model.find(&name).ok_or_else(|| refuse("there is no such parameter".into()))?;
            model.all[index].check(&gradient).map_err(refuse)?;
            sums[index] = Some(match sums[index].take() {
                Some(sum) => model.add(index, sum, gradient)?,
                None => gradient,
            });
        }
        self.0.step(comm, sums)
    }

    /// Each parameter's name and values, in the order of the names.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &[f32])> {
        self.0.model.all.iter().map(|parameter| (&parameter.name[..], &parameter.own.values[..]))
    }

    /// How many steps the ranks have made together. Under local SGD those are the outer ones.
    pub fn steps(&self) -> u64 {
        self.0.steps[0]
    }

    /// Changes the optimizer's rate, or the inner one's. A rank in
    /// [`finish_epoch`](super::finish_epoch) takes over the rate of those that still step.
    pub fn set_rate(&mut self, rate: f64) {
        self.0.model.optimizer.rate = rate;
    }

    /// Gives all ranks the weights, optimizer state and counters of `root`, as is needed after
    /// [`Communicator::join`]. What has been accumulated is dropped.
    pub fn broadcast(&mut self, comm: &Communicator, root: usize) -> Result<()> {
        let Stepper { name, model, steps, .. } = &mut self.0;
        let (name, mut numbers, mut counters) =
            (format!("ringfuse.{name}"), Vec::new(), vec![steps]);
        for Weights { values, state, updates } in model.all.iter_mut().map(Parameter::common_mut) {
            numbers.extend([values, state]);
            counters.push(updates);
        }
        comm.grouped_broadcast(&name, &mut numbers, root)?;
        comm.grouped_broadcast(&name, &mut counters, root)?;
        self.restart();
        Ok(())
    }

    /// Adds the weights, the optimizer's state and the counters. Under local SGD that is the outer
    /// optimizer: the inner ones differ between ranks, and are not saved.
    pub fn save<'a>(&'a self, checkpoint: &mut Checkpoint<'a>) -> Result<()> {
        let Stepper { name: owner, model, steps, .. } = &self.0;
        self.0.check_settled()?;
        checkpoint.replicated(format!("{owner}/steps"), steps, &[]);
        for Parameter { name, shape, own, shared } in &model.all {
            let Weights { values, state, updates } = shared.as_ref().unwrap_or(own);
            checkpoint.replicated(format!("{owner}/weights/{name}"), values, shape);
            checkpoint.replicated(format!("{owner}/state/{name}"), state, &[state.len()]);
            checkpoint.replicated(format!("{owner}/updates/{name}"), updates, &[]);
        }
        Ok(())
    }

    /// The reverse of [`save`](Self::save). A checkpoint that does not fit changes nothing.
    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        let Stepper { name: owner, model, steps, .. } = &mut self.0;
        stored.expect::<u64>(&format!("{owner}/steps"), &[])?;
        for Parameter { name, shape, own, shared } in &model.all {
            stored.expect::<f32>(&format!("{owner}/weights/{name}"), shape)?;
            stored.expect::<f32>(
                &format!("{owner}/state/{name}"),
                &[shared.as_ref().unwrap_or(own).state.len()],
            )?;
            stored.expect::<u64>(&format!("{owner}/updates/{name}"), &[])?;
        }
        stored.read_into(&format!("{owner}/steps"), steps)?;
        for parameter in &mut model.all {
            let name = parameter.name.clone();
            let Weights { values, state, updates } = parameter.common_mut();
            stored.read_into(&format!("{owner}/weights/{name}"), values)?;
            stored.read_into(&format!("{owner}/state/{name}"), state)?;
            stored.read_into(&format!("{owner}/updates/{name}"), updates)?;
        }
        self.restart();
        Ok(())
    }

    fn restart(&mut self) {
        self.0.forget_leftovers();
        self.0.model.all.iter_mut().for_each(Parameter::adopt_shared);
    }
}

/// Panics if there is no such parameter.
impl Index<&str> for Replica {
    type Output = [f32];

    fn index(&self, name: &str) -> &[f32] {
        let index = self
            .0
            .model
            .find(name)
            .unwrap_or_else(|| panic!("{:?} has no parameter {name:?}", self.0.name));
        &self.0.model.all[index].own.values
    }
}

impl Participant for Replica {}

impl Follower for Replica {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn has_leftovers(&self) -> bool {
        self.0.has_leftovers()
    }

    fn follow(&mut self, comm: &Communicator, _: Exchange) -> Result<()> {
        self.0.follow(comm)
    }
}
