//! When ranks exchange what, for any kind of tensor: accumulation, averaging and local SGD.

use super::Optimizer;
use super::epoch::{Exchange, announce};
use crate::error::error;
use crate::{Communicator, Compression, ReduceOp, ReduceOptions, Result};

/// How the ranks' work is combined. All ranks must give the same.
///
/// By default each batch is a step, which applies the mean of the gradients of all batches that
/// went into it. So a rank that has run out does not dilute the others.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Strategy {
    accumulation: u64,
    compression: Compression,
    period: Option<u64>,
    outer: Optimizer,
}

impl Default for Strategy {
    fn default() -> Self {
        Self::new()
    }
}

impl Strategy {
    /// One step for each batch, with gradients sent in full.
    pub const fn new() -> Self {
        let outer = Optimizer::sgd(1.0).nesterov();
        Self { accumulation: 1, compression: Compression::None, period: None, outer }
    }

    /// Makes one step for this many batches of each rank.
    pub const fn accumulate(self, batches: u64) -> Self {
        Self { accumulation: batches, ..self }
    }

    /// Sends dense gradients, or local SGD's changes, in 16 bits.
    pub const fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Has each rank take `period` steps alone, with an optimizer state of its own. Then the mean
    /// change of the ranks that took any is the gradient of an outer SGD on the shared weights.
    pub const fn local_sgd(self, period: u64) -> Self {
        Self { period: Some(period), ..self }
    }

    /// The outer SGD's rate. With the default of 1 and no momentum, the weights are averaged.
    pub const fn outer_rate(mut self, rate: f64) -> Self {
        self.outer.rate = rate;
        self
    }

    /// The outer SGD's Nesterov momentum. The default is 0.
    pub const fn outer_momentum(self, momentum: f64) -> Self {
        Self { outer: self.outer.momentum(momentum), ..self }
    }

    /// The outer optimizer, for local SGD.
    pub(super) fn check(&self) -> Result<Option<Optimizer>> {
        self.outer.check()?;
        if self.accumulation == 0 || self.period == Some(0) {
            Err(error!(InvalidArgument, "the accumulation and the period must be at least 1"))
        } else if self.period.is_none() && self.outer != Self::new().outer {
            Err(error!(InvalidArgument, "an outer rate or momentum needs local_sgd"))
        } else {
            Ok(self.period.map(|_| self.outer))
        }
    }
}

pub(super) type Reducing<G> = Box<dyn FnOnce() -> Result<G>>;

/// Parameters in an order that all ranks share, with their optimizers.
pub(super) trait Model {
    type Gradient;

    fn names(&self) -> Vec<&str>;
    fn rate(&self) -> f64;
    fn set_rate(&mut self, rate: f64);
    fn is_sparse(gradient: &Self::Gradient) -> bool;
    fn add(
        &self,
        index: usize,
        sum: Self::Gradient,
        more: Self::Gradient,
    ) -> Result<Self::Gradient>;
    /// Starts the reduction. `gradient` is `None` for zeros.
    fn reduce(
        &self,
        index: usize,
        gradient: Option<Self::Gradient>,
        how: &Reduction<'_>,
    ) -> Result<Reducing<Self::Gradient>>;
    fn apply(&mut self, gradients: Vec<Option<Self::Gradient>>, factor: f64) -> Result<()>;
    /// The shared weights less this rank's.
    fn drift(&self) -> Result<Vec<Option<Self::Gradient>>>;
    /// Updates the shared weights, and makes them this rank's.
    fn apply_outer(&mut self, drift: Vec<Option<Self::Gradient>>) -> Result<()>;
}

pub(super) struct Reduction<'a> {
    pub comm: &'a Communicator,
    pub name: String,
    /// They give the sum over the ranks, divided by `divisor`.
    pub options: ReduceOptions,
    pub divisor: u64,
    /// Whether no rank has a dense gradient.
    pub is_sparse: bool,
}

pub(super) struct Stepper<M: Model> {
    pub name: String,
    pub model: M,
    strategy: Strategy,
    sums: Vec<Option<M::Gradient>>,
    batches: u64,
    local_steps: u64,
    /// How often the shared weights have changed.
    pub steps: [u64; 1],
}

impl<M: Model> Stepper<M> {
    pub fn new(name: &str, model: M, strategy: Strategy) -> Self {
        let sums = model.names().iter().map(|_| None).collect();
        Self {
            name: name.to_owned(),
            model,
            strategy,
            sums,
            batches: 0,
            local_steps: 0,
            steps: [0],
        }
    }

    pub fn step(&mut self, comm: &Communicator, gradients: Vec<Option<M::Gradient>>) -> Result<()> {
        for (index, (sum, more)) in self.sums.iter_mut().zip(gradients).enumerate() {
            *sum = match (sum.take(), more) {
                (Some(sum), Some(more)) => Some(self.model.add(index, sum, more)?),
                (sum, more) => sum.or(more),
            };
        }
        self.batches += 1;
        if self.batches < self.strategy.accumulation {
            return Ok(());
        }
        if let Some(period) = self.strategy.period {
            self.step_alone()?;
            if self.local_steps < period {
                return Ok(());
            }
        }
        announce(comm, &self.name, Exchange::Step)?;
        self.exchange(comm, true)
    }

    pub fn follow(&mut self, comm: &Communicator) -> Result<()> {
        self.exchange(comm, false)
    }

    pub fn has_leftovers(&self) -> bool {
        self.batches + self.local_steps > 0
    }

    /// Only what all ranks share can be saved.
    pub fn check_settled(&self) -> Result<()> {
        if self.has_leftovers() {
            return Err(error!(
                InvalidArgument,
                "{:?} is in the middle of an accumulation or a local period. Save at its end, or after finish_epoch",
                self.name
            ));
        }
        Ok(())
    }

    pub fn forget_leftovers(&mut self) {
        self.take_sums();
        self.local_steps = 0;
    }

    fn exchange(&mut self, comm: &Communicator, is_active: bool) -> Result<()> {
        if self.strategy.period.is_some() {
            self.step_alone()?;
            let has_moved = std::mem::take(&mut self.local_steps) > 0;
            let drift = self.average(comm, self.model.drift()?, has_moved.into())?;
            self.model.apply_outer(drift)?;
        } else {
            self.share_rate(comm, is_active)?;
            let (sums, batches) = self.take_sums();
            let gradients = self.average(comm, sums, batches)?;
            self.model.apply(gradients, 1.0)?;
        }
        self.steps[0] += 1;
        Ok(())
    }

    /// A rank that has run out misses the schedule's changes. It takes the rate of those that have not,
    /// or else of those with leftovers.
    fn share_rate(&mut self, comm: &Communicator, is_active: bool) -> Result<()> {
        let offer = |counts: bool| if counts { self.model.rate() } else { f64::NEG_INFINITY };
        let mut rates = [is_active, self.batches > 0].map(offer);
        comm.allreduce(&format!("ringfuse.rate of {}", self.name), &mut rates, ReduceOp::Max)?;
        if let Some(rate) = rates.into_iter().find(|rate| rate.is_finite()) {
            self.model.set_rate(rate);
        }
        Ok(())
    }

    fn step_alone(&mut self) -> Result<()> {
        if let (sums, batches @ 1..) = self.take_sums() {
            self.model.apply(sums, 1.0 / batches as f64)?;
            self.local_steps += 1;
        }
        Ok(())
    }

    fn take_sums(&mut self) -> (Vec<Option<M::Gradient>>, u64) {
        (self.sums.iter_mut().map(Option::take).collect(), std::mem::take(&mut self.batches))
    }

    /// The ranks' sum over the sum of their weights, for each gradient that any rank has.
    fn average(
        &self,
        comm: &Communicator,
        gradients: Vec<Option<M::Gradient>>,
        weight: u64,
    ) -> Result<Vec<Option<M::Gradient>>> {
        // Sparse gradients are counted below this bit, and dense ones from it on.
        const DENSE: u64 = 1 << 32;
        let kind = |gradient: &M::Gradient| if M::is_sparse(gradient) { 1 } else { DENSE };
        let kinds = gradients.iter().map(|gradient| gradient.as_ref().map_or(0, kind));
        let mut census: Vec<u64> = kinds.chain([weight]).collect();
        comm.allreduce(&format!("ringfuse.census of {}", self.name), &mut census, ReduceOp::Sum)?;
        let divisor = census[gradients.len()];
        // An average, since a sum could overflow in 16 bits.
        let options = ReduceOptions::new(ReduceOp::Average)
            .postscale(comm.size() as f64 / divisor as f64)
            .compression(self.strategy.compression);

        let mut pending = Vec::new();
        for (index, (name, gradient)) in self.model.names().into_iter().zip(gradients).enumerate() {
            let (name, is_sparse) =
                (format!("ringfuse.{}/{name}", self.name), census[index] < DENSE);
            let how = Reduction { comm, name, options, divisor, is_sparse };
            pending.push(
                (census[index] > 0)
                    .then(|| self.model.reduce(index, gradient, &how))
                    .transpose()?,
            );
        }
        pending.into_iter().map(|reducing| reducing.map(|wait| wait()).transpose()).collect()
    }
}
