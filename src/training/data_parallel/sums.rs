//! The gradients that a model has accumulated, and their way through the step's state machine.

use crate::training::front::{Front, Parameter, Reduction};
use crate::training::step::{
    self, Action, GradientId, Layout, Machine, Members, OptimizerId, SetId, Settings, Step,
    Synchronization, Tensors, Totals, View, Weighting,
};
use crate::training::{Strategy, status_round};
use crate::{Communicator, Error, Result};

/// A model has a machine of its own, whose one process set is the communicator of the present step.
const SET: SetId = SetId(0);

/// Gradients, each with the index of its parameter, in rising order.
pub(super) type Indexed<F> = Vec<(usize, <F as Front>::Gradient)>;

pub(super) struct Sums<F: Front> {
    machine: Machine,
    optimizer: OptimizerId,
    strategy: Strategy,
    held: Held<F>,
}

/// For each parameter, the sum of its gradients. The index of a parameter is its id in the machine.
struct Held<F: Front>(Vec<Option<F::Gradient>>);

impl<F: Front> Tensors for Held<F> {
    type Error = Error;

    fn look(&mut self, gradient: GradientId) -> Result<Option<View>> {
        let Some(sum) = &self.0[gradient.0] else { return Ok(None) };
        let layout =
            if F::is_sparse(sum) { Layout::Sparse { dimensions: 1 } } else { Layout::Dense };
        Ok(Some(View { layout, is_changed: false }))
    }
}

impl<F: Front> Sums<F> {
    pub fn new(model: &str, parameters: &[Parameter], strategy: Strategy) -> Self {
        let mut machine = Machine::default();
        let is_local = strategy.period.is_some();
        let optimizer = machine.add_optimizer(Settings {
            set: SET,
            weighting: (!is_local).then_some(Weighting::Neutral),
            passes_per_step: strategy.accumulation,
            makes_dense: false,
        });
        let names = parameters.iter().map(|it| format!("ringfuse.{model}/{}", it.name));
        machine.add_matched_gradients(optimizer, names.collect());
        let held = Held(parameters.iter().map(|_| None).collect());
        Self { machine, optimizer, strategy, held }
    }

    /// Adds one batch's gradients, and returns whether a step is due.
    pub fn add(&mut self, gradients: Vec<Option<F::Gradient>>) -> Result<bool> {
        for (sum, more) in self.held.0.iter_mut().zip(gradients) {
            if let Some(more) = more {
                F::accumulate(sum, more)?;
            }
        }
        Ok(self.machine.count_pass(self.optimizer))
    }

    /// How many batches have gone into the sums.
    pub fn batches(&self) -> u64 {
        self.machine.passes(self.optimizer)
    }

    /// Takes this rank's own sums, and starts new ones.
    pub fn take(&mut self) -> Result<Indexed<F>> {
        self.machine.clear(self.optimizer, &mut self.held)?;
        let sums = self.held.0.iter_mut().enumerate();
        Ok(sums.filter_map(|(index, sum)| Some((index, sum.take()?))).collect())
    }

    /// Agrees with the other ranks on the step, and returns the mean of the sums over the step's terms. It
    /// leaves out a parameter for which no rank has a gradient. If the ranks fail to agree, the sums stay.
    /// If a reduction fails, they are gone.
    pub fn average(
        &mut self,
        comm: &Communicator,
        front: &mut F,
        step: Step,
    ) -> Result<(Indexed<F>, Totals)> {
        let mut has_sent = false;
        let result = self.synchronize(comm, front, step, &mut has_sent);
        if result.is_ok() || has_sent {
            self.take()?;
        }
        result
    }

    fn synchronize(
        &mut self,
        comm: &Communicator,
        front: &mut F,
        step: Step,
        has_sent: &mut bool,
    ) -> Result<(Indexed<F>, Totals)> {
        let Self { machine, optimizer, strategy, held } = self;
        let members = Members { number: 0, size: comm.size(), epoch: 0 };
        machine.set_members(SET, members, held)?;
        let mut synchronization = Synchronization::of_step(machine, *optimizer, step);
        let mut action = synchronization.start(machine, held)?;
        let mut means = Vec::new();
        loop {
            action = match action {
                Action::Say(statement) => {
                    let heard = status_round::say(comm, &statement)?;
                    synchronization.handle_heard(machine, &heard, held)?
                }
                Action::Reduce { to_start, to_wait } => {
                    *has_sent = true;
                    let divisor = synchronization.totals().terms;
                    let reduced = held.reduce(comm, front, strategy, &to_start, divisor);
                    for flight in to_wait {
                        machine.end_flight(SET, flight, reduced.is_ok(), held)?;
                    }
                    means = reduced?;
                    synchronization.handle_reduced(machine, held)?
                }
                Action::Done => return Ok((means, synchronization.totals().clone())),
            };
        }
    }
}

impl<F: Front> Held<F> {
    /// Starts all reductions, and then waits for them.
    fn reduce(
        &mut self,
        comm: &Communicator,
        front: &mut F,
        strategy: &Strategy,
        reductions: &[step::Reduction],
        divisor: u64,
    ) -> Result<Indexed<F>> {
        let mut waits = Vec::new();
        for step::Reduction { name, gradients, layout, .. } in reductions {
            // The machine has no groups, so each reduction has one gradient.
            let GradientId(index) = gradients[0];
            let reduction = Reduction {
                comm,
                index,
                name,
                options: strategy.mean(comm, divisor),
                divisor,
                is_sparse: *layout != Layout::Dense,
                is_sharded: strategy.is_sharded,
            };
            waits.push((index, front.reduce(self.0[index].take(), &reduction)?));
        }
        waits.into_iter().map(|(index, wait)| Ok((index, wait()?))).collect()
    }
}
