//! A front whose gradients are single numbers, and which treats them as PyTorch treats its tensors.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hasher};
use std::rc::Rc;

use fastrand::Rng;
use ringfuse::training::step::*;
use ringfuse::{Error, Result};

use super::network::{Network, Part, Round};

const SET: SetId = SetId(0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Value {
    pub number: f64,
    pub layout: Layout,
}

impl Value {
    pub fn plus(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| Self {
            number: self.number + other.number,
            layout: self.layout.max(other.layout),
        })
    }
}

#[derive(Default)]
struct Parameter {
    gradient: Option<Value>,
    is_changed: bool,
    excess: f64,
    sent: Option<Value>,
    /// Whether `gradient` is the very tensor that is in flight.
    holds_sent: bool,
}

#[derive(Default)]
struct Parameters {
    all: Vec<Parameter>,
    results: VecDeque<Value>,
}

impl Tensors for Parameters {
    type Error = Error;

    fn look(&mut self, id: GradientId) -> Result<Option<View>> {
        let Parameter { gradient, is_changed, .. } = self.all[id.0];
        Ok(gradient.map(|value| View { layout: value.layout, is_changed }))
    }

    fn note_version(&mut self, id: GradientId) -> Result<()> {
        self.all[id.0].is_changed = false;
        Ok(())
    }

    fn scale(&mut self, id: GradientId, share: f64) -> Result<()> {
        self.all[id.0].change(|number| number * share);
        Ok(())
    }

    fn note_excess(&mut self, id: GradientId, factor: Option<f64>) -> Result<()> {
        let parameter = &mut self.all[id.0];
        parameter.excess = factor.map_or(f64::NAN, |it| it * parameter.gradient.unwrap().number);
        Ok(())
    }

    fn subtract_excess(&mut self, id: GradientId) -> Result<()> {
        let excess = self.all[id.0].excess;
        self.all[id.0].change(|number| number - excess);
        Ok(())
    }

    fn take_off(&mut self, id: GradientId, leaves_zeros: bool) -> Result<()> {
        let parameter = &mut self.all[id.0];
        if std::mem::take(&mut parameter.holds_sent) {
            let zeros = parameter.sent.map(|sent| Value { number: 0.0, ..sent });
            parameter.gradient = zeros.filter(|_| leaves_zeros);
        }
        Ok(())
    }

    fn receive(&mut self, id: GradientId, receipt: Receipt) -> Result<()> {
        let parameter = &mut self.all[id.0];
        let result = self.results.pop_front().or(parameter.sent.take()).unwrap();
        let later = parameter.gradient.filter(|_| !std::mem::take(&mut parameter.holds_sent));
        if let Receipt::Keep { share } = receipt {
            let factor = if later.is_some() { share } else { 1.0 };
            parameter.gradient =
                Some(Value { number: result.number * factor, ..result }.plus(later));
        }
        Ok(())
    }

    fn checksum(&mut self, ids: &[GradientId]) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        for value in ids.iter().filter_map(|id| self.all[id.0].gradient) {
            hasher.write_u64(value.number.to_bits());
        }
        Ok(hasher.finish())
    }
}

impl Parameter {
    fn change(&mut self, change: impl Fn(f64) -> f64) {
        assert!(!self.holds_sent, "a tensor is written to while it is in flight");
        if let Some(value) = &mut self.gradient {
            value.number = change(value.number);
            self.is_changed = true;
        }
    }
}

/// What all ranks know of one optimizer. Its parameters are called `0`, `1` and so on.
#[derive(Clone, Debug)]
pub struct Shape {
    pub parameters: usize,
    pub weighting: Weighting,
    pub passes_per_step: u64,
    pub is_grouped: bool,
}

pub struct Rank<'a> {
    pub number: usize,
    /// Decides whether a backward pass returns in the middle of its waits, as it does after a signal.
    pub interrupts: Option<Rng>,
    /// Decides after which gradients a backward pass sends those that are ready.
    sends: Rng,
    network: &'a Network,
    machine: Machine,
    parameters: Parameters,
    optimizers: Vec<(OptimizerId, Vec<GradientId>)>,
    flights: BTreeMap<FlightId, (Rc<Round>, Weighting)>,
}

impl<'a> Rank<'a> {
    /// The parameters of all optimizers are numbered through, in order.
    pub fn new(network: &'a Network, number: usize, shapes: &[Shape]) -> Self {
        let mut rank = Self {
            number,
            interrupts: None,
            sends: Rng::with_seed(number as u64),
            network,
            machine: Machine::default(),
            parameters: Parameters::default(),
            optimizers: Vec::new(),
            flights: BTreeMap::new(),
        };
        shapes.iter().for_each(|shape| rank.add_optimizer(shape));
        rank.start_epoch(0);
        rank
    }

    pub fn add_optimizer(&mut self, shape: &Shape) {
        let id = self.machine.add_optimizer(Settings {
            set: SET,
            weighting: Some(shape.weighting),
            passes_per_step: shape.passes_per_step,
            makes_dense: false,
        });
        let named: Vec<_> =
            (0..shape.parameters).map(|at| (self.machine.add_gradient(), at.to_string())).collect();
        self.parameters.all.extend(named.iter().map(|_| Parameter::default()));
        self.machine.set_gradients(id, &named);
        let gradients: Vec<_> = named.into_iter().map(|(gradient, _)| gradient).collect();
        if shape.is_grouped {
            self.machine.add_group(id, &gradients);
        }
        self.optimizers.push((id, gradients));
    }

    /// Drops the newest optimizer with its parameters.
    pub fn drop_optimizer(&mut self) {
        let (id, gradients) = self.optimizers.pop().unwrap();
        self.machine.drop_optimizer(id);
        gradients.into_iter().for_each(|gradient| self.machine.drop_gradient(gradient));
        self.machine.collect_garbage();
    }

    /// Adds to the gradients in this order. A pass that `fails` never gets to its end.
    pub async fn backward(&mut self, terms: &[(usize, Value)], fails: bool) -> Result<()> {
        let mut pass = Pass::default();
        self.machine.look_for_changes(&mut self.parameters)?;
        for &(index, term) in terms {
            let view = self.parameters.look(GradientId(index))?;
            self.machine.before_accumulation(GradientId(index), view, &mut self.parameters)?;
            let parameter = &mut self.parameters.all[index];
            parameter.change(|number| number);
            parameter.gradient = Some(term.plus(parameter.gradient));
            parameter.is_changed = true;
            pass.add(&mut self.machine, GradientId(index), &mut self.parameters)?;
            if self.sends.bool() {
                let mut ready = Vec::new();
                pass.send(&mut self.machine, &mut self.parameters, &mut ready)?;
                ready.into_iter().for_each(|reduction| self.start(reduction));
            }
        }
        if fails {
            return Ok(());
        }
        let mut last = Vec::new();
        let mut due = pass.end(&mut self.machine, &mut self.parameters, &mut last)?;
        last.into_iter().for_each(|reduction| self.start(reduction));
        if let Some(mut rounds) = due.next(&self.machine, None) {
            self.drive(&mut rounds, true).await?;
            assert!(due.next(&self.machine, Some(&rounds)).is_none());
        }
        Ok(())
    }

    /// Replaces a gradient behind the machine's back.
    pub fn assign(&mut self, index: usize, value: Option<Value>) {
        let parameter = &mut self.parameters.all[index];
        parameter.gradient = value;
        parameter.is_changed = true;
        parameter.holds_sent = false;
    }

    /// Changes the optimizer's gradients in place, behind the machine's back.
    pub fn add_noise(&mut self, optimizer: usize, noise: f64) {
        for id in &self.optimizers[optimizer].1 {
            self.parameters.all[id.0].change(|number| number + noise);
        }
    }

    pub async fn synchronize(&mut self, optimizer: usize, step: Step) -> Result<Totals> {
        let mut rounds =
            Synchronization::of_step(&self.machine, self.optimizers[optimizer].0, step);
        self.drive(&mut rounds, false).await?;
        Ok(rounds.totals().clone())
    }

    /// Returns the gradients with which the optimizer steps.
    pub fn apply(&mut self, optimizer: usize) -> Result<Vec<Option<Value>>> {
        let (id, gradients) = &self.optimizers[optimizer];
        self.machine.end_step(*id, &mut self.parameters)?;
        Ok(gradients.iter().map(|id| self.parameters.all[id.0].gradient).collect())
    }

    pub fn clear(&mut self, optimizer: usize) -> Result<()> {
        let (id, gradients) = self.optimizers[optimizer].clone();
        self.machine.clear(id, &mut self.parameters)?;
        gradients.into_iter().for_each(|id| self.assign(id.0, None));
        Ok(())
    }

    pub async fn join(&mut self) {
        let epoch = self.network.join(self.number).await;
        self.start_epoch(epoch);
    }

    fn start_epoch(&mut self, epoch: u64) {
        let members = Members { number: 0, size: self.network.size, epoch };
        self.machine.set_members(SET, members, &mut self.parameters).unwrap();
    }

    async fn drive(&mut self, rounds: &mut Synchronization, is_pass: bool) -> Result<()> {
        let mut action = rounds.start(&mut self.machine, &mut self.parameters)?;
        loop {
            action = match action {
                Action::Say(statement) => {
                    let heard = self.network.say(self.number, &statement).await;
                    rounds.handle_heard(&mut self.machine, &heard, &mut self.parameters)?
                }
                Action::Reduce { to_start, to_wait } => {
                    to_start.into_iter().for_each(|reduction| self.start(reduction));
                    for flight in to_wait {
                        if is_pass && self.interrupts.as_mut().is_some_and(|it| it.u8(..10) == 0) {
                            return self.machine.stop_waiting(SET, &mut self.parameters);
                        }
                        self.parameters.results = self.wait(flight).await;
                        self.machine.end_flight(SET, flight, true, &mut self.parameters)?;
                    }
                    rounds.handle_reduced(&mut self.machine, &mut self.parameters)?
                }
                Action::Done => return Ok(()),
            };
        }
    }

    fn start(&mut self, reduction: Reduction) {
        let Reduction { layout, .. } = reduction;
        let mut numbers = Vec::new();
        for id in reduction.gradients {
            let parameter = &mut self.parameters.all[id.0];
            let sent = Value { number: 0.0, layout }.plus(parameter.gradient);
            assert_eq!(sent.layout, layout, "a dense gradient cannot travel sparse");
            (parameter.gradient, parameter.sent) = (Some(sent), Some(sent));
            parameter.holds_sent = true;
            numbers.push(sent.number);
        }
        let part = Part::Gradients(layout, numbers);
        let round = self.network.submit(self.number, &reduction.name, part);
        let weighting = self.machine.settings(reduction.optimizer).weighting.unwrap();
        self.flights.insert(reduction.flight, (round, weighting));
    }

    async fn wait(&mut self, flight: FlightId) -> VecDeque<Value> {
        let (round, weighting) = self.flights.remove(&flight).unwrap();
        let parts = self.network.wait(&round).await;
        let Part::Gradients(layout, own) = parts[&self.number].clone() else { unreachable!() };
        let factor = factor(weighting, self.network.size, parts.len());
        let mut sums = vec![0.0; own.len()];
        for part in parts.into_values() {
            let Part::Gradients(theirs, numbers) = part else { unreachable!() };
            assert_eq!((theirs, numbers.len()), (layout, own.len()), "the ranks' calls differ");
            sums.iter_mut().zip(numbers).for_each(|(sum, number)| *sum += number);
        }
        sums.into_iter().map(|sum| Value { number: sum * factor, layout }).collect()
    }
}

/// What a reduction multiplies the sum of the active ranks' gradients by.
pub fn factor(weighting: Weighting, size: usize, active: usize) -> f64 {
    match weighting {
        Weighting::Sum => 1.0,
        Weighting::Average => 1.0 / size as f64,
        Weighting::Neutral => 1.0 / active as f64,
    }
}
