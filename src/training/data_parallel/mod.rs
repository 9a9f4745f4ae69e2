//! The training step that all Rust fronts share.
//!
//! It accumulates gradients, and runs averaged steps, sharded steps and local SGD. The
//! [state machine](super::step) makes the decisions, and the [`Front`] does the arithmetic on tensors.

mod saving;
mod sums;
mod verification;

use self::sums::Sums;
use self::verification::{Verification, Weights};
use super::Strategy;
use super::front::{Front, Parameter};
use super::local_sgd::{LocalSgd, Period};
use super::step::Step;
use crate::error::error;
use crate::{Communicator, Result};

/// One rank's copy of a model, with the work that the other ranks have not yet seen.
pub struct DataParallel<F: Front> {
    /// The model and its optimizer.
    pub front: F,
    name: String,
    parameters: Vec<Parameter>,
    strategy: Strategy,
    /// This rank, and the size of the communicator, when the model was made.
    rank: usize,
    size: usize,
    sums: Sums<F>,
    verification: Verification,
    /// Both are `None` unless the strategy is local SGD.
    local_sgd: Option<LocalSgd>,
    period: Option<Period>,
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
        let period = Period::of(&strategy)?;
        let local_sgd = period.map(|_| LocalSgd::new(name, &parameters, &front, strategy));
        Ok(Self {
            name: name.into(),
            strategy,
            rank: comm.rank(),
            size: comm.size(),
            sums: Sums::new(name, &parameters, strategy),
            verification: Verification::new(name, &parameters, &front, &strategy),
            local_sgd: local_sgd.transpose()?,
            period,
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
        for (index, _) in gradients.iter().enumerate().filter(|(_, it)| it.is_some()) {
            self.verification.note_gradient(index);
            if let Some(local_sgd) = &mut self.local_sgd {
                local_sgd.note_gradient(index);
            }
        }
        let is_due = self.sums.add(gradients)?;
        if let Some(local_sgd) = &mut self.local_sgd {
            local_sgd.poll(comm)?;
        }
        if !is_due {
            return Ok(());
        }
        self.local_step()?;
        if self.period.is_some_and(|period| !period.is_over()) {
            return Ok(());
        }
        self.step_together(comm, false)
    }

    /// Whether this rank has accumulated gradients, or local steps, that the weights of the other ranks
    /// do not yet reflect.
    pub fn has_unsent_work(&self) -> bool {
        let has_local_steps = self.period.is_some_and(|period| period.has_begun());
        self.sums.batches() > 0 || has_local_steps || self.has_mean_in_flight()
    }

    /// Takes part in a step of the other ranks, for a rank that is in `finish_epoch`.
    pub fn take_part(&mut self, comm: &Communicator) -> Result<()> {
        self.check_communicator(comm)?;
        self.step_together(comm, true)
    }

    /// Gives all ranks the counter of steps that `root` has, and under local SGD its global weights and
    /// outer optimizer. It drops any unsent work.
    pub(super) fn broadcast(&mut self, comm: &Communicator, root: usize) -> Result<()> {
        self.check_no_mean_in_flight()?;
        comm.broadcast(&format!("ringfuse.{}", self.name), &mut self.steps, root)?;
        self.drop_unsent_work()?;
        if let Some(local_sgd) = &mut self.local_sgd {
            local_sgd.broadcast(comm, root, &mut self.front)?;
        }
        Ok(())
    }

    pub(super) fn strategy(&self) -> &Strategy {
        &self.strategy
    }

    fn has_mean_in_flight(&self) -> bool {
        self.local_sgd.as_ref().is_some_and(LocalSgd::has_mean_in_flight)
    }

    /// An overlapped mean cannot be dropped, because the ranks may have started different parts of
    /// it.
    fn check_no_mean_in_flight(&self) -> Result<()> {
        if self.has_mean_in_flight() {
            return Err(error!(
                InvalidArgument,
                "{:?} has an overlapped outer step under way. Call finish_epoch first", self.name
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

    /// Says that the weights have been replaced, so that the next step compares them all.
    pub fn note_new_weights(&mut self) {
        self.verification.rotation.restart();
    }

    /// Goes on from weights that have been loaded or broadcast.
    fn drop_unsent_work(&mut self) -> Result<()> {
        self.note_new_weights();
        if let Some(period) = &mut self.period {
            period.restart();
        }
        self.sums.take().map(drop)
    }

    /// Makes a step together with the other ranks. A rank that `has_run_out` is in `finish_epoch`.
    fn step_together(&mut self, comm: &Communicator, has_run_out: bool) -> Result<()> {
        self.local_step()?;
        let samplers = comm.samplers().take_new();
        let weights = Weights::of(&self.front, self.local_sgd.as_ref());
        let step = Step {
            name: Some(self.name.clone()),
            has_run_out,
            terms: self.period.map_or(self.sums.batches(), |period| period.has_begun().into()),
            rates: if self.period.is_some() { Vec::new() } else { self.front.rates() },
            fingerprint: self.verification.fingerprint(comm, &weights, &samplers)?,
            looks_for_hidden_changes: false,
            can_check_later: false,
            needs_all_ranks: self.strategy.needs_all_ranks(),
        };
        let (means, totals) = self.sums.average(comm, &mut self.front, step)?;
        means.iter().for_each(|&(index, _)| self.verification.note_gradient(index));
        if totals.do_fingerprints_differ {
            let weights = Weights::of(&self.front, self.local_sgd.as_ref());
            self.verification.compare(comm, &weights, samplers)?;
        }
        self.verification.rotation.count_steps(self.strategy.period.unwrap_or(1));
        if let (Some(local_sgd), Some(period)) = (&mut self.local_sgd, &mut self.period) {
            period.restart();
            self.steps[0] += local_sgd.end_period(comm, &mut self.front, totals.terms)?;
            return Ok(());
        }
        if let Some(rates) = totals.rates {
            self.front.set_rates(&rates);
        }
        let updated: Vec<_> = means.iter().map(|&(index, _)| index).collect();
        self.front.apply(means, 1.0)?;
        if self.strategy.is_sharded {
            self.front.gather(comm, &format!("ringfuse.shares of {}", self.name), &updated)?;
        }
        self.steps[0] += 1;
        Ok(())
    }

    /// Under local SGD, applies the accumulated gradients, if there are any, to this rank's weights alone.
    fn local_step(&mut self) -> Result<()> {
        let batches = self.sums.batches();
        if let Some(period) = &mut self.period
            && batches > 0
        {
            self.front.apply(self.sums.take()?, 1.0 / batches as f64)?;
            period.count_step();
        }
        Ok(())
    }
}
