//! The status rounds at the end of one backward pass or before one step, and the reductions between them.
//!
//! A driver calls [`start`](Synchronization::start), carries out the [`Action`], and hands back the
//! result for the next action, until the action is `Done`.

use std::collections::BTreeMap;

use smallvec::smallvec;

use super::flights::Reduction;
use super::machine::{FlightId, Machine, OptimizerId, SetId, Together};
use super::matching::OwnOffer;
use super::statement::{Heard, Said, Statement, Topic, differing};
use super::status::{Equality, Status, StepKind, StepName, StepStatus, Totals};
use super::survey::Survey;
use super::tensors::{GradientId, Layout, Tensors};
use crate::error::error;

/// A step that this rank is about to make.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The model's name, by which ranks that have run out of batches find it. Without a name, the
    /// parameters alone tell optimizers apart.
    pub name: Option<String>,
    /// Whether this rank has run out of batches, and only takes part in the step of the others.
    pub has_run_out: bool,
    /// How many terms this rank adds to the step's mean, for a front that divides by their total.
    pub terms: u64,
    /// This rank's learning rates, for a front that lets the ranks agree on them.
    pub rates: Vec<f64>,
    /// See [`Rotation::fingerprint`](super::Rotation::fingerprint).
    pub fingerprint: u64,
    /// Whether to compare the ranks' gradients even if no version shows a change. If they differ, the
    /// program writes to them unseen, and all later steps of the optimizer compare them too.
    pub looks_for_hidden_changes: bool,
    /// Whether the front can make the next fingerprint cover gradients that the program has changed. A step
    /// then goes on [unchecked](Totals::is_unchecked) if such changes have always been equal on all ranks.
    pub can_check_later: bool,
    /// Whether each rank has a part in the step that no other can take over, so that none may have joined.
    pub needs_all_ranks: bool,
}

/// What the driver must do next.
#[derive(Debug)]
pub enum Action {
    /// Tell the other ranks this, and pass what all have said to
    /// [`handle_heard`](Synchronization::handle_heard).
    Say(Statement),
    /// Start reductions and wait for them. Report each end to
    /// [`end_flight`](Machine::end_flight), even after one has failed. If all have succeeded, go on
    /// with [`handle_reduced`](Synchronization::handle_reduced).
    Reduce {
        /// The reductions that have not been started.
        to_start: Vec<Reduction>,
        /// Those, and the ones that were started earlier, in the order of their starts.
        to_wait: Vec<FlightId>,
    },
    /// The backward pass may return, or the optimizer may step.
    Done,
}

enum Goal {
    Backward { optimizers: Vec<OptimizerId>, later_sets: u64 },
    Step(OptimizerId, Step),
}

/// What the driver's present action is for.
enum Stage {
    Status,
    Matching(OwnOffer),
    Reducing(Said<Status>),
    /// An interrupt has left reductions of an earlier round unfinished.
    Resuming,
    Checksum(Said<Status>),
}

/// One rank's way to an agreement on one process set.
pub struct Synchronization {
    set: SetId,
    goal: Goal,
    stage: Stage,
    totals: Totals,
    /// Whether a rank is known to have run out of batches. Its status mostly differs from the others'.
    is_epoch_ending: bool,
    /// The numbers of gradients whose layouts the last status round has left unsure.
    unsure: Vec<usize>,
    has_reduced_again: bool,
}

impl Synchronization {
    /// It is done when all ranks have the same gradients for the optimizer's parameters.
    pub fn of_step(machine: &Machine, optimizer: OptimizerId, step: Step) -> Self {
        let is_epoch_ending = step.has_run_out;
        let set = machine.optimizers[&optimizer].settings.set;
        Self { is_epoch_ending, ..Self::new(set, Goal::Step(optimizer, step)) }
    }

    /// It is done when the gradients of the pass are reduced.
    pub(super) fn of_pass(set: SetId, optimizers: Vec<OptimizerId>, later_sets: u64) -> Self {
        Self::new(set, Goal::Backward { optimizers, later_sets })
    }

    fn new(set: SetId, goal: Goal) -> Self {
        Self {
            set,
            goal,
            stage: Stage::Status,
            totals: Totals::default(),
            is_epoch_ending: false,
            unsure: Vec::new(),
            has_reduced_again: false,
        }
    }

    /// The process set on which the actions take place.
    pub fn set(&self) -> SetId {
        self.set
    }

    /// What the ranks bring to the step. It is known from the first action on that is not `Say`.
    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub(super) fn later_sets(&self) -> u64 {
        match self.goal {
            Goal::Backward { later_sets, .. } => later_sets,
            Goal::Step(..) => 0,
        }
    }

    /// Begins a status round, after the reductions that an interrupted driver has left unfinished. The
    /// other ranks have finished those, and must not hear of them again.
    pub fn start<T: Tensors>(
        &mut self,
        machine: &mut Machine,
        tensors: &mut T,
    ) -> Result<Action, T::Error> {
        let mut to_wait: Vec<_> = machine.set(self.set).agreed.iter().copied().collect();
        to_wait.sort_unstable();
        if !to_wait.is_empty() {
            // If any are left here, the program may have changed them since, so they get no version now.
            machine.set(self.set).received.clear();
            for flight in &to_wait {
                for id in machine.set(self.set).in_flight[flight].clone() {
                    machine.gradient(id).check_if_discarded(tensors.look(id)?);
                }
            }
            self.stage = Stage::Resuming;
            return Ok(Action::Reduce { to_start: Vec::new(), to_wait });
        }
        self.stage = Stage::Status;
        let statement = self.status(machine, tensors)?.statement();
        Ok(Action::Say(if self.is_epoch_ending { statement.always_gathered() } else { statement }))
    }

    /// Takes the result of [`Action::Say`].
    pub fn handle_heard<T: Tensors>(
        &mut self,
        machine: &mut Machine,
        heard: &Heard,
        tensors: &mut T,
    ) -> Result<Action, T::Error> {
        match std::mem::replace(&mut self.stage, Stage::Status) {
            Stage::Status => self.handle_statuses(machine, heard.decode(Topic::Status)?, tensors),
            Stage::Matching(own) => {
                machine.set(self.set).matching.extend(&own, &heard.decode(Topic::Names)?)?;
                self.start(machine, tensors)
            }
            Stage::Checksum(statuses) => {
                let are_equal =
                    differing(heard.decode::<u64>(Topic::Checksum)?.by_rank()).is_none();
                if let Goal::Step(optimizer, _) = self.goal {
                    *machine.optimizer(optimizer).have_changes_been_equal.get_or_insert(true) &=
                        are_equal;
                }
                if are_equal {
                    self.accept_changes(machine, tensors)
                } else {
                    self.reduce_again(machine, &statuses, tensors)
                }
            }
            Stage::Reducing(_) | Stage::Resuming => panic!("the action was to reduce"),
        }
    }

    /// Goes on after all reductions of [`Action::Reduce`] have succeeded.
    pub fn handle_reduced<T: Tensors>(
        &mut self,
        machine: &mut Machine,
        tensors: &mut T,
    ) -> Result<Action, T::Error> {
        match std::mem::replace(&mut self.stage, Stage::Status) {
            Stage::Reducing(statuses) => self.end_round(machine, statuses, tensors),
            Stage::Resuming => self.start(machine, tensors),
            _ => panic!("the action was not to reduce"),
        }
    }

    fn handle_statuses<T: Tensors>(
        &mut self,
        machine: &mut Machine,
        statuses: Said<Status>,
        tensors: &mut T,
    ) -> Result<Action, T::Error> {
        if statuses.is_any_waiting() {
            // The ranks that have run out now know the step, and say in the next round what they have for it.
            statuses.check_same_step()?;
            self.is_epoch_ending = true;
            return self.start(machine, tensors);
        }
        if statuses.values().any(|status| status.has_unmatched) {
            let in_use = self.gradients(machine);
            let set = machine.sets.get_mut(&self.set).expect("a set is never removed");
            let own = set.matching.offer(&in_use, |id| machine.gradients[&id].is_gone);
            let statement = Statement::new(Topic::Names, &own.offer);
            self.stage = Stage::Matching(own);
            return Ok(Action::Say(statement));
        }
        if statuses.are_all_stepping() {
            machine.set(self.set).passes = 0;
            statuses.check_same_step()?;
            self.check_no_rank_is_missing(machine, statuses.active)?;
            self.totals = statuses.totals()?;
        }
        let has_asked_for_layouts = !std::mem::take(&mut self.unsure).is_empty();
        if !has_asked_for_layouts {
            self.unsure = statuses.unsure_layouts();
            if !self.unsure.is_empty() {
                return self.start(machine, tensors);
            }
        }
        let to_start = self.begin_flights(machine, &statuses, tensors)?;
        let to_wait: Vec<_> = machine.set(self.set).in_flight.keys().copied().collect();
        if to_wait.is_empty() {
            return self.end_round(machine, statuses, tensors);
        }
        let set = machine.set(self.set);
        set.agreed.extend(&to_wait);
        set.active = statuses.active;
        set.received.clear();
        self.stage = Stage::Reducing(statuses);
        Ok(Action::Reduce { to_start, to_wait })
    }

    fn check_no_rank_is_missing(&self, machine: &Machine, active: usize) -> crate::Result<()> {
        let size = machine.sets[&self.set].members.map_or(active, |members| members.size);
        match &self.goal {
            Goal::Step(_, step) if step.needs_all_ranks && active < size => Err(error!(
                Joined,
                "the strategy of {:?} needs all {size} ranks in each step, but only {active} have not \
                 joined. End an uneven epoch with finish_epoch instead of join",
                step.name.as_deref().unwrap_or("the optimizer")
            )),
            _ => Ok(()),
        }
    }

    /// Begins a flight for each gradient that any rank has to send, unless this rank has already sent it.
    fn begin_flights<T: Tensors>(
        &self,
        machine: &mut Machine,
        statuses: &Said<Status>,
        tensors: &mut T,
    ) -> Result<Vec<Reduction>, T::Error> {
        let mut unsent = BTreeMap::new();
        for (number, layout) in statuses.layouts() {
            let id = machine.sets[&self.set].matching.gradient(number).ok_or_else(|| {
                error!(Mismatch, "another rank has a gradient for a parameter that this rank lacks")
            })?;
            let gradient = machine.gradient(id);
            if gradient.flight.is_none() {
                if !gradient.is_pending {
                    gradient.make_local(tensors)?;
                }
                unsent.insert(number, (id, layout));
            }
        }
        let mut reductions = Vec::new();
        while let Some((_, (id, layout))) = unsent.pop_first() {
            let mut together: Together = smallvec![id];
            // A frozen member may still have a gradient from an earlier pass. It travels alone, because
            // another rank may already have sent the rest of its group.
            if let (Layout::Dense, Some(group)) = (layout, machine.owner_state(id).groups.get(&id))
                && !tensors.is_frozen(id)?
            {
                let matching = &machine.sets[&self.set].matching;
                together.clear();
                for &member in group.iter() {
                    let is_dense = |it: &usize| unsent.get(it).is_some_and(|it| it.1 == layout);
                    if member == id {
                        together.push(id);
                    } else if let Some(number) = matching.number(member).filter(is_dense)
                        && !tensors.is_frozen(member)?
                    {
                        unsent.remove(&number);
                        together.push(member);
                    }
                }
            }
            reductions.push(machine.begin_flight(self.set, together, layout));
        }
        Ok(reductions)
    }

    /// Decides what follows a status round whose reductions have ended.
    fn end_round<T: Tensors>(
        &mut self,
        machine: &mut Machine,
        statuses: Said<Status>,
        tensors: &mut T,
    ) -> Result<Action, T::Error> {
        for id in self.gradients(machine) {
            machine.gradient(id).keep(tensors)?;
        }
        statuses.check_reductions()?;
        let own_passes = self.passes(machine);
        if let Goal::Backward { later_sets, .. } = &mut self.goal {
            *later_sets |= statuses.later_sets();
            let has_more = statuses.has_more_of_pass(own_passes);
            return if has_more { self.start(machine, tensors) } else { Ok(Action::Done) };
        }
        if !statuses.are_all_stepping() {
            return self.start(machine, tensors);
        }
        if statuses.has_gradients_to_send() {
            // If every gradient of the step has just been reduced, a further round could find no difference.
            let is_all_reduced = statuses.steps().all(|(_, step)| step.is_all_local);
            return if is_all_reduced { Ok(Action::Done) } else { self.start(machine, tensors) };
        }
        match statuses.equality()? {
            Equality::Equal => Ok(Action::Done),
            Equality::Different => self.reduce_again(machine, &statuses, tensors),
            Equality::Likely => {
                self.totals.is_unchecked = true;
                self.accept_changes(machine, tensors)
            }
            Equality::Unknown => {
                let mut gradients = self.gradients(machine);
                gradients.sort_by_key(|&id| machine.sets[&self.set].matching.number(id));
                let statement = Statement::new(Topic::Checksum, &tensors.checksum(&gradients)?);
                self.stage = Stage::Checksum(statuses);
                Ok(Action::Say(statement))
            }
        }
    }

    fn accept_changes<T: Tensors>(
        &self,
        machine: &mut Machine,
        tensors: &mut T,
    ) -> Result<Action, T::Error> {
        for id in self.gradients(machine) {
            machine.gradient(id).note_version(tensors)?;
        }
        Ok(Action::Done)
    }

    /// The program has made the ranks' gradients differ, by adding noise for example.
    fn reduce_again<T: Tensors>(
        &mut self,
        machine: &mut Machine,
        statuses: &Said<Status>,
        tensors: &mut T,
    ) -> Result<Action, T::Error> {
        if std::mem::replace(&mut self.has_reduced_again, true) {
            let why = "the ranks' gradients still differ after their reduction. A compressor must give \
                       all ranks the same tensor back";
            return Err(error!(Mismatch, "{why}").into());
        }
        if let Goal::Step(optimizer, _) = self.goal {
            machine.optimizer(optimizer).hides_changes |= statuses.are_changes_hidden();
        }
        let are_new = statuses.are_gradients_new();
        for id in self.gradients(machine) {
            let gradient = machine.gradient(id);
            if are_new {
                gradient.forget();
            }
            gradient.make_local(tensors)?;
        }
        self.start(machine, tensors)
    }

    /// The gradients that this rank is here for.
    fn gradients(&self, machine: &Machine) -> Vec<GradientId> {
        let optimizers = match &self.goal {
            Goal::Step(optimizer, _) => return machine.optimizers[optimizer].gradients.clone(),
            Goal::Backward { optimizers, .. } => optimizers,
        };
        let mut owned = Vec::new();
        for &id in optimizers {
            let Some(optimizer) = machine.optimizers.get(&id) else { continue };
            let is_owned = |&it: &GradientId| machine.owner(it) == Some(id);
            let gradients = optimizer.gradients.iter().copied().filter(is_owned);
            owned.extend(gradients.filter(|it| !machine.gradients[it].is_gone));
        }
        owned
    }

    fn passes(&self, machine: &Machine) -> Option<u64> {
        let has_reached_set =
            matches!(&self.goal, Goal::Backward { optimizers, .. } if !optimizers.is_empty());
        has_reached_set.then(|| machine.sets[&self.set].passes)
    }

    fn status<T: Tensors>(
        &self,
        machine: &mut Machine,
        tensors: &mut T,
    ) -> Result<Status, T::Error> {
        let mut survey = Survey::take(machine, self.set, &self.gradients(machine), tensors)?;
        for &number in &self.unsure {
            survey.add_layout(machine, self.set, number, tensors)?;
        }
        let passes = self.passes(machine);
        Ok(match &self.goal {
            &Goal::Backward { later_sets, .. } => survey.of_backward(passes, later_sets),
            Goal::Step(optimizer, step) => survey.of_step(StepStatus {
                name: step.name.as_deref().map(|name| StepName::new(name, StepKind::Update)),
                has_run_out: step.has_run_out,
                terms: step.terms,
                rates: step.rates.clone(),
                fingerprint: step.fingerprint,
                may_hide_changes: step.looks_for_hidden_changes
                    || machine.optimizers[optimizer].hides_changes,
                checks_later: step.can_check_later
                    && machine.optimizers[optimizer].have_changes_been_equal == Some(true),
                ..StepStatus::default()
            }),
        })
    }
}
