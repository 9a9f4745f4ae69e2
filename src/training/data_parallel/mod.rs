//! The training step that all fronts share.
//!
//! It decides when the ranks exchange what: it accumulates gradients, averages them over the ranks,
//! and runs sharded steps and local SGD. The arithmetic on the tensors is left to the [`Front`].

mod saving;

use super::Strategy;
use super::epoch::{Exchange, announce};
use super::front::{Front, Parameter, Reduction};
use super::local_sgd::LocalSgd;
use crate::error::error;
use crate::{Communicator, ReduceOp, Result};

/// One rank's copy of a model, with the work that it has not yet exchanged with the other ranks.
pub struct DataParallel<F: Front> {
    /// The model and its optimizer.
    pub front: F,
    name: String,
    parameters: Vec<Parameter>,
    strategy: Strategy,
    /// This rank, and the size of the communicator, when the model was made.
    rank: usize,
    size: usize,
    /// For each parameter, the sum of its gradients in the last `batches` batches.
    sums: Vec<Option<F::Gradient>>,
    batches: u64,
    local_sgd: Option<LocalSgd>,
    /// Under local SGD, how many steps this rank has taken since the last exchange.
    local_steps: u64,
    /// How many steps the ranks have made together.
    steps: [u64; 1],
}

impl<F: Front> DataParallel<F> {
    /// Checks the strategy and wraps `front`, whose weights must already be the same on all ranks. It
    /// does not communicate.
    pub fn new(
        comm: &Communicator,
        name: &str,
        parameters: Vec<Parameter>,
        front: F,
        strategy: Strategy,
    ) -> Result<Self> {
        strategy.check()?;
        let local_sgd = strategy.period.map(|_| LocalSgd::new(name, &parameters, &front, strategy));
        Ok(Self {
            name: name.into(),
            strategy,
            rank: comm.rank(),
            size: comm.size(),
            sums: parameters.iter().map(|_| None).collect(),
            batches: 0,
            local_sgd: local_sgd.transpose()?,
            local_steps: 0,
            steps: [0],
            parameters,
            front,
        })
    }

    /// The model's name in collectives and checkpoints.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The parameters that [`new`](Self::new) was given.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// How many steps the ranks have made together. Under local SGD, it counts the outer steps.
    pub fn steps(&self) -> u64 {
        self.steps[0]
    }

    /// Takes one batch's gradient for each parameter, and makes a step if the strategy says that one is
    /// due.
    pub fn step(&mut self, comm: &Communicator, gradients: Vec<Option<F::Gradient>>) -> Result<()> {
        self.check_communicator(comm)?;
        for (sum, more) in self.sums.iter_mut().zip(gradients) {
            more.map_or(Ok(()), |more| F::accumulate(sum, more))?;
        }
        self.batches += 1;
        if let Some(local_sgd) = &mut self.local_sgd {
            local_sgd.poll(comm)?;
        }
        if self.batches < self.strategy.accumulation {
            return Ok(());
        }
        if let Some(period) = self.strategy.period {
            self.local_step()?;
            if self.local_steps < period {
                return Ok(());
            }
        }
        announce(comm, &self.name, Exchange::Step)?;
        self.exchange(comm, true)
    }

    /// Whether this rank has accumulated gradients, or local steps, that the weights of the other ranks
    /// do not yet reflect.
    pub fn has_unsent_work(&self) -> bool {
        self.batches + self.local_steps > 0 || self.is_exchanging()
    }

    /// Takes part in a step of the other ranks, for a rank that is in `finish_epoch`.
    pub fn take_part(&mut self, comm: &Communicator) -> Result<()> {
        self.check_communicator(comm)?;
        self.exchange(comm, false)
    }

    /// Gives all ranks the counter of steps that `root` has, and under local SGD its global weights and
    /// outer optimizer. It drops any unsent work.
    pub(super) fn broadcast(&mut self, comm: &Communicator, root: usize) -> Result<()> {
        self.check_no_exchange()?;
        comm.broadcast(&format!("ringfuse.{}", self.name), &mut self.steps, root)?;
        self.drop_unsent_work();
        self.local_sgd.as_mut().map_or(Ok(()), |it| it.broadcast(comm, root, &mut self.front))
    }

    pub(super) fn strategy(&self) -> &Strategy {
        &self.strategy
    }

    fn is_exchanging(&self) -> bool {
        self.local_sgd.as_ref().is_some_and(LocalSgd::is_exchanging)
    }

    /// An overlapped exchange cannot be dropped, because the ranks may have started different parts of
    /// it.
    fn check_no_exchange(&self) -> Result<()> {
        if self.is_exchanging() {
            return Err(error!(
                InvalidArgument,
                "{:?} has an overlapped exchange under way. Call finish_epoch first", self.name
            ));
        }
        Ok(())
    }

    fn check_communicator(&self, comm: &Communicator) -> Result<()> {
        if self.strategy.needs_all_ranks() && (comm.rank(), comm.size()) != (self.rank, self.size) {
            return Err(error!(
                InvalidArgument,
                "{:?} was made for another communicator", self.name
            ));
        }
        Ok(())
    }

    fn drop_unsent_work(&mut self) {
        self.take_sums();
        self.local_steps = 0;
    }

    /// Makes a step together with the other ranks. `is_active` is false for a rank that has run out
    /// of batches and is in `finish_epoch`.
    fn exchange(&mut self, comm: &Communicator, is_active: bool) -> Result<()> {
        if self.local_sgd.is_some() {
            self.local_step()?;
            let (_, divisor) = self.count(comm, Vec::new(), (self.local_steps > 0).into())?;
            self.local_steps = 0;
            let local_sgd = self.local_sgd.as_mut().expect("it was checked above");
            self.steps[0] += local_sgd.end_period(comm, &mut self.front, divisor)?;
            return Ok(());
        }
        self.agree_on_rate(comm, is_active)?;
        let means = self.average(comm)?;
        let updated: Vec<_> = means.iter().map(|&(index, _)| index).collect();
        self.front.apply(means, 1.0)?;
        if self.strategy.is_sharded {
            self.front.gather(comm, &format!("ringfuse.shares of {}", self.name), &updated)?;
        }
        self.steps[0] += 1;
        Ok(())
    }

    /// A rank that has run out of batches misses the changes that the loop makes to the learning
    /// rate. So all ranks take the rate of the active ranks. If no rank is active, they take the
    /// rate of the ranks that have accumulated gradients.
    fn agree_on_rate(&mut self, comm: &Communicator, is_active: bool) -> Result<()> {
        let own = self.front.rates();
        let rates_if =
            |counts| own.iter().map(move |&rate| if counts { rate } else { f64::NEG_INFINITY });
        let mut rates: Vec<_> =
            [is_active, self.batches > 0].into_iter().flat_map(rates_if).collect();
        comm.allreduce(&format!("ringfuse.rate of {}", self.name), &mut rates, ReduceOp::Max)?;
        let mut choices = rates.chunks(own.len().max(1));
        if let Some(rates) = choices.find(|rates| rates.iter().all(|rate| rate.is_finite())) {
            self.front.set_rates(rates);
        }
        Ok(())
    }

    /// Applies the accumulated gradients, if there are any, to this rank's weights alone.
    fn local_step(&mut self) -> Result<()> {
        if let (sums, batches @ 1..) = self.take_sums() {
            let sums = sums.into_iter().enumerate().filter_map(|(index, sum)| Some((index, sum?)));
            self.front.apply(sums.collect(), 1.0 / batches as f64)?;
            self.local_steps += 1;
        }
        Ok(())
    }

    /// Takes the accumulated gradients, and the number of batches that went into them.
    fn take_sums(&mut self) -> (Vec<Option<F::Gradient>>, u64) {
        (self.sums.iter_mut().map(Option::take).collect(), std::mem::take(&mut self.batches))
    }

    /// Sums `counts` and `terms` over the ranks, in one allreduce. It fails if a rank has joined
    /// although the strategy needs all ranks.
    fn count(
        &self,
        comm: &Communicator,
        mut counts: Vec<u64>,
        terms: u64,
    ) -> Result<(Vec<u64>, u64)> {
        let (name, len) = (&self.name, counts.len());
        counts.extend([terms, 1]);
        comm.allreduce(&format!("ringfuse.counts of {name}"), &mut counts, ReduceOp::Sum)?;
        let (terms, ranks) = (counts[len], counts[len + 1]);
        if self.strategy.needs_all_ranks() && ranks < comm.size() as u64 {
            return Err(error!(
                Joined,
                "the strategy of {name:?} needs all {} ranks in each step, but only {ranks} have not joined. \
                 End an uneven epoch with finish_epoch instead of join",
                comm.size()
            ));
        }
        counts.truncate(len);
        Ok((counts, terms))
    }

    /// Takes the accumulated gradients, and returns their mean over the batches of all ranks. It leaves
    /// out a parameter for which no rank has a gradient.
    fn average(&mut self, comm: &Communicator) -> Result<Vec<(usize, F::Gradient)>> {
        // A parameter's count has the ranks with a sparse gradient in its low 32 bits, and the ranks
        // with a dense one in its high 32 bits.
        const DENSE: u64 = 1 << 32;
        let (sums, batches) = self.take_sums();
        let count = |sum: &F::Gradient| if F::is_sparse(sum) { 1 } else { DENSE };
        let counts = sums.iter().map(|sum| sum.as_ref().map_or(0, count)).collect();
        let (counts, divisor) = self.count(comm, counts, batches)?;
        let (options, is_sharded) = (self.strategy.mean(comm, divisor), self.strategy.is_sharded);

        let mut waits = Vec::new();
        for (index, own) in sums.into_iter().enumerate().filter(|&(index, _)| counts[index] > 0) {
            let name = &format!("ringfuse.{}/{}", self.name, self.parameters[index].name);
            let is_sparse = counts[index] < DENSE;
            let reduction =
                Reduction { comm, index, name, options, divisor, is_sparse, is_sharded };
            waits.push((index, self.front.reduce(own, &reduction)?));
        }
        waits.into_iter().map(|(index, wait)| Ok((index, wait()?))).collect()
    }
}
