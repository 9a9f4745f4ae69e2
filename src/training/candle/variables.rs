//! A `VarMap` as a model. Variables are known by name: their ids and order differ between processes.

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var};
use candle_nn::{Optimizer, VarMap};

use super::Resumable;
use super::tensors::{self, Call};
use crate::error::error;
use crate::training::stepper::{Model, Reducing, Reduction};

pub(super) fn sorted(variables: &VarMap) -> Vec<(String, Var)> {
    let variables = variables.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    let mut sorted: Vec<_> =
        variables.iter().map(|(name, variable)| (name.clone(), variable.clone())).collect();
    sorted.sort_by(|a, b| a.0.cmp(&b.0));
    sorted
}

pub(super) struct Variables<O> {
    pub trained: Vec<(String, Var)>,
    /// Those that are not floats.
    fixed: Vec<(String, Var)>,
    pub inner: O,
    /// Under local SGD, what all ranks last agreed on, and its optimizer.
    shared: Option<(Vec<Var>, Resumable)>,
}

impl<O: Optimizer> Variables<O> {
    pub fn new(
        variables: &VarMap,
        config: O::Config,
        outer: Option<crate::training::Optimizer>,
    ) -> Result<Self> {
        let (trained, fixed): (Vec<_>, _) =
            sorted(variables).into_iter().partition(|(_, variable)| variable.dtype().is_float());
        let own = trained.iter().map(|(_, variable)| variable);
        let shared = outer.map(|outer| {
            let copies = own
                .clone()
                .map(|variable| Var::from_tensor(&variable.detach().copy()?))
                .collect::<Result<Vec<_>>>()?;
            Resumable::new(copies.clone(), outer).map(|outer| (copies, outer))
        });
        Ok(Self {
            inner: O::new(own.cloned().collect(), config)?,
            shared: shared.transpose()?,
            trained,
            fixed,
        })
    }

    pub fn adopt_shared(&self) -> Result<()> {
        let shared = self.shared.iter().flat_map(|(shared, _)| shared);
        self.trained.iter().zip(shared).try_for_each(|((_, own), shared)| own.set(shared))
    }
}

impl Variables<Resumable> {
    /// Everything that is the same on all ranks, by its name in a checkpoint.
    pub fn state(&self, owner: &str) -> Vec<(String, Tensor)> {
        let optimizer = self.shared.as_ref().map_or(&self.inner, |(_, outer)| outer);
        let mut all: Vec<_> = self
            .fixed
            .iter()
            .map(|(name, variable)| (format!("{owner}/weights/{name}"), variable.detach()))
            .collect();
        for ((name, _), tensors) in self.trained.iter().zip(optimizer.tensors()) {
            all.extend(tensors.map(|(role, tensor)| (format!("{owner}/{role}/{name}"), tensor)));
        }
        all
    }
}

fn store<'a>(
    variables: impl Iterator<Item = &'a Var>,
    gradients: Vec<Option<Tensor>>,
    factor: f64,
) -> Result<GradStore> {
    // candle has no other way to make an empty one.
    let mut store = Tensor::new(0_f32, &Device::Cpu)?.backward()?;
    for (variable, gradient) in variables.zip(gradients) {
        if let Some(gradient) = gradient {
            store.insert(variable, if factor == 1.0 { gradient } else { (gradient * factor)? });
        }
    }
    Ok(store)
}

pub(super) fn ours<T>(result: Result<T>) -> crate::Result<T> {
    result.map_err(|why| error!(InvalidArgument, "candle has failed: {why}"))
}

impl<O: Optimizer> Model for Variables<O> {
    type Gradient = Tensor;

    fn names(&self) -> Vec<&str> {
        self.trained.iter().map(|(name, _)| &name[..]).collect()
    }

    fn rate(&self) -> f64 {
        self.inner.learning_rate()
    }

    fn set_rate(&mut self, rate: f64) {
        self.inner.set_learning_rate(rate);
    }

    fn is_sparse(_: &Tensor) -> bool {
        false
    }

    fn add(&self, _: usize, sum: Tensor, more: Tensor) -> crate::Result<Tensor> {
        ours(sum + more)
    }

    fn reduce(
        &self,
        index: usize,
        gradient: Option<Tensor>,
        how: &Reduction<'_>,
    ) -> crate::Result<Reducing<Tensor>> {
        let gradient = ours(gradient.map_or_else(|| self.trained[index].1.zeros_like(), Ok))?;
        ours(tensors::start(how.comm, &how.name, &gradient, Call::Allreduce(how.options)))
    }

    fn apply(&mut self, gradients: Vec<Option<Tensor>>, factor: f64) -> crate::Result<()> {
        let variables = self.trained.iter().map(|(_, variable)| variable);
        ours(store(variables, gradients, factor).and_then(|store| self.inner.step(&store)))
    }

    fn drift(&self) -> crate::Result<Vec<Option<Tensor>>> {
        let pairs = self.shared.iter().flat_map(|(shared, _)| shared).zip(&self.trained);
        ours(pairs.map(|(shared, (_, own))| (shared.detach() - own.detach()).map(Some)).collect())
    }

    fn apply_outer(&mut self, drift: Vec<Option<Tensor>>) -> crate::Result<()> {
        if let Some((shared, outer)) = &mut self.shared {
            ours(store(shared.iter(), drift, 1.0).and_then(|store| outer.step(&store)))?;
        }
        ours(self.adopt_shared())
    }
}
