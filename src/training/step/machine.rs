//! All that one rank knows about its gradients, its optimizers and their process sets.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::gradient::Gradient;
use super::matching::Matching;
use super::tensors::{GradientId, Layout, Tensors, View};

/// An optimizer of a [`Machine`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OptimizerId(usize);

/// A process set, by any number that the front uses for no other set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId(pub usize);

/// A reduction that has been started. Later reductions have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlightId(pub(super) u64);

/// A process set while this rank is in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Members {
    /// The set's number, which is the same on all ranks. A backward pass visits the sets in this order.
    pub number: usize,
    /// How many ranks the set has.
    pub size: usize,
    /// Changes whenever ranks may have missed what the others have agreed on: at the end of a join, and
    /// when the set gets other ranks.
    pub epoch: u64,
}

/// The gradients of one collective. Mostly that is a single one.
pub type Together = SmallVec<[GradientId; 2]>;

/// How a reduction weighs the ranks' gradients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weighting {
    /// It adds them.
    Sum,
    /// It divides their sum by the size of the set, in which joined ranks count.
    Average,
    /// It gives a gradient back that all active ranks send, as their average or their maximum does.
    Neutral,
}

/// What the machine needs to know of an optimizer.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The ranks with which it steps.
    pub set: SetId,
    /// `None` if it steps on this rank's own gradients, as under local SGD.
    pub weighting: Option<Weighting>,
    /// The backward passes before this one only add to this rank's gradients.
    pub passes_per_step: u64,
    /// Whether it gets dense gradients in place of sparse ones.
    pub makes_dense: bool,
}

/// The state outlives the program's optimizer, because another rank may have kept its own.
pub(super) struct Optimizer {
    pub settings: Settings,
    pub gradients: Vec<GradientId>,
    /// For each gradient that travels with others, its whole group.
    pub groups: HashMap<GradientId, Arc<[GradientId]>>,
    /// The backward passes that have ended since the last step, or since the gradients were cleared.
    pub passes: u64,
    pub is_gone: bool,
    /// Whether the program has been seen to change reduced gradients without changing their versions.
    pub hides_changes: bool,
    /// Whether all checksums of its gradients have been equal. `None` before the first.
    pub have_changes_been_equal: Option<bool>,
    has_stepped: bool,
    /// Whether a new optimizer has taken over from this one, which has not been used since.
    is_replaced: bool,
}

#[derive(Default)]
pub(super) struct Set {
    /// `None` while this rank is not in the set.
    pub members: Option<Members>,
    epoch: u64,
    /// The backward passes since the ranks last stepped together.
    pub passes: u64,
    pub matching: Matching,
    pub in_flight: BTreeMap<FlightId, Together>,
    /// The flights that a status round has made all ranks start, and that have not ended on this rank.
    pub agreed: HashSet<FlightId>,
    /// How many ranks had not joined in that round.
    pub active: usize,
    /// The gradients of that round whose flights have ended.
    pub received: Vec<GradientId>,
    /// Whether a thread is in status rounds. Another thread's backward pass then sends nothing early, since
    /// the first would wait for a flight that the other ranks have not agreed to.
    pub is_in_rounds: bool,
}

/// One rank's state between status rounds.
#[derive(Default)]
pub struct Machine {
    pub(super) gradients: HashMap<GradientId, Gradient>,
    pub(super) optimizers: HashMap<OptimizerId, Optimizer>,
    pub(super) sets: BTreeMap<SetId, Set>,
    /// The optimizers of each gradient. The one that was made or used last comes last.
    owners: HashMap<GradientId, SmallVec<[OptimizerId; 2]>>,
    gradients_added: usize,
    optimizers_added: usize,
    pub(super) flights_begun: u64,
    /// Whether autograd has added to a gradient since the last backward pass or step has ended.
    pub(super) is_accumulating: bool,
}

/// # What the program makes and drops
impl Machine {
    /// Starts to follow the gradient of one more parameter.
    pub fn add_gradient(&mut self) -> GradientId {
        let id = GradientId(self.gradients_added);
        self.gradients_added += 1;
        self.gradients.insert(id, Gradient::new(id));
        id
    }

    /// Adds an optimizer that has no parameters yet.
    pub fn add_optimizer(&mut self, settings: Settings) -> OptimizerId {
        let id = OptimizerId(self.optimizers_added);
        self.optimizers_added += 1;
        self.sets.entry(settings.set).or_default();
        let optimizer = Optimizer {
            settings,
            gradients: Vec::new(),
            groups: HashMap::default(),
            passes: 0,
            is_gone: false,
            hides_changes: false,
            have_changes_been_equal: None,
            has_stepped: false,
            is_replaced: false,
        };
        self.optimizers.insert(id, optimizer);
        id
    }

    /// Gives the optimizer these gradients, which the ranks will match by their names.
    ///
    /// A new optimizer is taken to be for the program's next stage. The other optimizers of its parameters
    /// that have stepped then count as replaced, until they are used again.
    pub fn set_gradients(&mut self, id: OptimizerId, named: &[(GradientId, String)]) {
        if self.optimizer(id).gradients.is_empty() {
            for older in named.iter().filter_map(|(it, _)| self.owners.get(it)).flatten() {
                let older = self.optimizers.get_mut(older).expect("an owner is kept");
                older.is_replaced = older.has_stepped;
            }
        }
        let optimizer = self.optimizer(id);
        optimizer.gradients = named.iter().map(|&(gradient, _)| gradient).collect();
        let settings = optimizer.settings;
        if settings.weighting.is_some() {
            for (gradient, name) in named {
                self.set(settings.set).matching.add(*gradient, name);
            }
        }
        self.claim(id);
    }

    /// Gives the optimizer a new gradient for each name, which needs no matching: all ranks list the same
    /// names in the same order. The set's epoch must then never change.
    pub fn add_matched_gradients(&mut self, id: OptimizerId, names: Vec<String>) {
        let set = self.optimizer(id).settings.set;
        for name in names {
            let gradient = self.add_gradient();
            self.optimizer(id).gradients.push(gradient);
            self.set(set).matching.push_matched(gradient, name.into());
        }
        self.claim(id);
    }

    /// Makes these gradients of the optimizer travel together.
    pub fn add_group(&mut self, id: OptimizerId, group: &[GradientId]) {
        let shared: Arc<[GradientId]> = group.into();
        self.optimizer(id).groups.extend(group.iter().map(|&member| (member, shared.clone())));
    }

    /// Says that the program has dropped the parameter.
    pub fn drop_gradient(&mut self, id: GradientId) {
        self.gradient(id).is_gone = true;
    }

    /// Says that the program has dropped the optimizer.
    pub fn drop_optimizer(&mut self, id: OptimizerId) {
        self.optimizer(id).is_gone = true;
    }

    /// Frees the state of what the program has dropped and the ranks no longer know of. Returns its ids.
    pub fn collect_garbage(&mut self) -> (Vec<GradientId>, Vec<OptimizerId>) {
        let is_matchable = |id| self.sets.values().any(|set| set.matching.mentions(id));
        let gradients: Vec<_> = (self.gradients)
            .extract_if(|&id, it| it.is_gone && it.flight.is_none() && !is_matchable(id))
            .map(|(id, _)| id)
            .collect();
        if !gradients.is_empty() {
            let exists = |id: &GradientId| self.gradients.contains_key(id);
            self.owners.retain(|id, _| exists(id));
            for optimizer in self.optimizers.values_mut() {
                optimizer.gradients.retain(exists);
            }
        }
        let owners: HashSet<_> = self.owners.values().flatten().collect();
        let optimizers = self.optimizers.extract_if(|id, it| it.is_gone && !owners.contains(id));
        (gradients, optimizers.map(|(id, _)| id).collect())
    }

    /// For a driver with several threads: says whether one is in status rounds. Returns the old value.
    pub fn set_in_rounds(&mut self, set: SetId, is_in_rounds: bool) -> bool {
        std::mem::replace(&mut self.set(set).is_in_rounds, is_in_rounds)
    }

    /// Says that this rank is in no process set, except those that it names to `set_members` after this.
    pub fn leave_all_sets(&mut self) {
        for set in self.sets.values_mut() {
            set.members = None;
        }
    }

    /// Says which ranks a process set has now. A new epoch ends the reductions that are in flight as if they
    /// had failed, and returns them.
    pub fn set_members<T: Tensors>(
        &mut self,
        id: SetId,
        members: Members,
        tensors: &mut T,
    ) -> Result<Vec<FlightId>, T::Error> {
        let set = self.sets.entry(id).or_default();
        set.members = Some(members);
        if members.epoch == set.epoch {
            return Ok(Vec::new());
        }
        set.epoch = members.epoch;
        set.passes = 0;
        set.agreed.clear();
        set.received.clear();
        let in_flight = std::mem::take(&mut set.in_flight);
        let matched = set.matching.reset();
        for &id in in_flight.values().flatten() {
            let gradient = self.gradient(id);
            gradient.check_if_discarded(tensors.look(id)?);
            tensors.receive(id, gradient.end_flight(None))?;
        }
        for id in matched {
            self.gradient(id).start_step();
        }
        Ok(in_flight.into_keys().collect())
    }
}

/// # What the program does with them
impl Machine {
    /// Says that the program uses the optimizer, which makes it the owner of its gradients.
    pub fn claim(&mut self, id: OptimizerId) {
        self.optimizer(id).is_replaced = false;
        for &gradient in &self.optimizers[&id].gradients {
            let owners = self.owners.entry(gradient).or_default();
            if owners.last() != Some(&id) {
                owners.retain(|owner| *owner != id && !self.optimizers[owner].is_gone);
                owners.push(id);
            }
        }
    }

    /// The gradient's owner, unless that is replaced or this rank is not in its process set.
    pub fn active_owner(&self, gradient: GradientId) -> Option<OptimizerId> {
        let id = self.owner(gradient)?;
        let owner = &self.optimizers[&id];
        let is_active = !owner.is_replaced && self.sets[&owner.settings.set].members.is_some();
        is_active.then_some(id)
    }

    /// The optimizer's settings, which the program may change between steps.
    pub fn settings(&mut self, id: OptimizerId) -> &mut Settings {
        &mut self.optimizer(id).settings
    }

    /// Finds out what the program has done to the gradients since the last backward pass or step. A driver
    /// calls this before each pass.
    ///
    /// Gradients may be views that share one version. So this cannot be left to each gradient's own turn
    /// in the pass, by when autograd may have raised that version.
    pub fn look_for_changes<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        if self.is_accumulating {
            return Ok(());
        }
        self.gradients.values_mut().try_for_each(|gradient| gradient.look_for_changes(tensors))
    }

    /// Says that it is not the program that has raised versions since `look_for_changes`. Autograd or an
    /// optimizer has, perhaps through another view of a local gradient's buffer.
    pub fn note_local_versions<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        self.gradients.values_mut().try_for_each(|gradient| gradient.note_local_version(tensors))
    }

    /// Says that autograd is about to add to the gradient. `view` is what [`Tensors::look`] gives now.
    pub fn before_accumulation<T: Tensors>(
        &mut self,
        id: GradientId,
        view: Option<View>,
        tensors: &mut T,
    ) -> Result<(), T::Error> {
        self.gradient(id).before_accumulation(view, tensors)
    }

    /// Counts a backward pass of the optimizer. Returns whether its gradients are due after that pass.
    pub fn count_pass(&mut self, id: OptimizerId) -> bool {
        let optimizer = self.optimizer(id);
        optimizer.passes += 1;
        optimizer.passes >= optimizer.settings.passes_per_step
    }

    /// The backward passes since the optimizer last stepped or was cleared.
    pub fn passes(&self, id: OptimizerId) -> u64 {
        self.optimizers[&id].passes
    }

    /// Says that the optimizer has stepped, and that its gradients stay where they are.
    pub fn end_step<T: Tensors>(
        &mut self,
        id: OptimizerId,
        tensors: &mut T,
    ) -> Result<(), T::Error> {
        let optimizer = self.optimizer(id);
        optimizer.passes = 0;
        optimizer.has_stepped = true;
        self.is_accumulating = false;
        self.for_each_gradient(id, |gradient| gradient.mark_applied(tensors))?;
        self.note_local_versions(tensors)
    }

    /// Says that the optimizer is about to zero or drop its gradients. A driver that zeroes them in place
    /// then calls [`note_local_versions`](Self::note_local_versions).
    pub fn clear<T: Tensors>(&mut self, id: OptimizerId, tensors: &mut T) -> Result<(), T::Error> {
        self.optimizer(id).passes = 0;
        self.for_each_gradient(id, |gradient| gradient.clear(tensors))?;
        self.look_for_changes(tensors)
    }
}

/// # For backward passes and status rounds
impl Machine {
    pub(super) fn gradient(&mut self, id: GradientId) -> &mut Gradient {
        self.gradients.get_mut(&id).expect("a gradient is kept while it is referred to")
    }

    pub(super) fn set(&mut self, id: SetId) -> &mut Set {
        self.sets.get_mut(&id).expect("a set is never removed")
    }

    pub(super) fn optimizer(&mut self, id: OptimizerId) -> &mut Optimizer {
        self.optimizers.get_mut(&id).expect("an optimizer is kept while the program has it")
    }

    pub(super) fn for_each_gradient<E>(
        &mut self,
        id: OptimizerId,
        mut visit: impl FnMut(&mut Gradient) -> Result<(), E>,
    ) -> Result<(), E> {
        for gradient in &self.optimizers[&id].gradients {
            visit(self.gradients.get_mut(gradient).expect("an optimizer lists only what exists"))?;
        }
        Ok(())
    }

    /// The optimizer that was made or used last, among those that the program still has.
    pub(super) fn owner(&self, gradient: GradientId) -> Option<OptimizerId> {
        let owners = self.owners.get(&gradient)?;
        let living = owners.iter().rfind(|owner| !self.optimizers[owner].is_gone);
        living.or(owners.last()).copied()
    }

    pub(super) fn owner_of_matched(&self, gradient: GradientId) -> OptimizerId {
        self.owner(gradient).expect("only an optimizer adds a gradient to a matching")
    }

    /// The owner of a gradient that some optimizer has had.
    pub(super) fn owner_state(&self, gradient: GradientId) -> &Optimizer {
        &self.optimizers[&self.owner_of_matched(gradient)]
    }

    /// The layout in which the gradient's owner wants a gradient of this layout.
    pub(super) fn wanted_layout(&self, gradient: GradientId, layout: Layout) -> Layout {
        let becomes_dense =
            layout == Layout::Dense || self.owner_state(gradient).settings.makes_dense;
        if becomes_dense { Layout::Dense } else { layout }
    }

    /// Whether the optimizer reduces gradients with other ranks.
    pub(super) fn has_peers(&self, optimizer: &Optimizer) -> bool {
        let members = self.sets[&optimizer.settings.set].members;
        optimizer.settings.weighting.is_some() && members.is_some_and(|it| it.size > 1)
    }
}
