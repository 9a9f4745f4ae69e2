//! One backward pass: which gradients it sends while it runs, and which process sets it ends on.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use smallvec::smallvec;

use super::flights::Reduction;
use super::machine::{Machine, OptimizerId, SetId, Together};
use super::synchronization::Synchronization;
use super::tensors::{GradientId, Layout, Tensors};

/// A backward pass that is running.
#[derive(Default)]
pub struct Pass {
    computed: HashSet<GradientId>,
    optimizers: BTreeSet<OptimizerId>,
    /// A gradient is ready only when the next one comes. By then all hooks that the program has put on its
    /// parameter have run, and those may change the gradient.
    latest: Together,
    ready: Vec<Together>,
}

impl Pass {
    /// Says that autograd has added to a gradient.
    pub fn add<T: Tensors>(
        &mut self,
        machine: &mut Machine,
        gradient: GradientId,
        tensors: &mut T,
    ) -> Result<(), T::Error> {
        machine.is_accumulating = true;
        machine.gradient(gradient).after_accumulation(tensors)?;
        let Some(owner) = machine.active_owner(gradient) else { return Ok(()) };
        self.note_computed(machine, gradient);
        if self.optimizers.insert(owner) {
            machine.for_each_gradient(owner, |gradient| {
                gradient.begin_pass();
                Ok::<_, T::Error>(())
            })?;
        }
        let ready = self.ready_with(machine, gradient, tensors)?;
        self.ready.push(std::mem::replace(&mut self.latest, ready));
        Ok(())
    }

    /// Adds to `reductions` those that the driver is to start now, even after an error. It may call this as
    /// seldom as it likes.
    pub fn send<T: Tensors>(
        &mut self,
        machine: &mut Machine,
        tensors: &mut T,
        reductions: &mut Vec<Reduction>,
    ) -> Result<(), T::Error> {
        for gradients in self.ready.drain(..) {
            reductions.extend(send_early(machine, gradients, tensors)?);
        }
        Ok(())
    }

    /// Makes a pass that this one has called a part of it, as for a reentrant checkpoint.
    pub fn absorb(&mut self, machine: &mut Machine, inner: Self) {
        inner.computed.into_iter().for_each(|gradient| self.note_computed(machine, gradient));
        self.optimizers.extend(inner.optimizers);
        self.ready.extend(inner.ready);
        self.ready.push(inner.latest);
    }

    fn note_computed(&mut self, machine: &mut Machine, id: GradientId) {
        if !self.computed.insert(id)
            && let Some(gradient) = machine.gradients.get_mut(&id)
        {
            gradient.comes_in_parts = true;
        }
    }

    /// The optimizers that own the gradients to which the pass has added.
    pub fn optimizers(&self) -> impl Iterator<Item = OptimizerId> {
        self.optimizers.iter().copied()
    }

    /// Counts the pass, and returns the process sets on which it now needs status rounds. It also
    /// [`send`](Self::send)s all that is left, which can then share a batch with the status.
    pub fn end<T: Tensors>(
        mut self,
        machine: &mut Machine,
        tensors: &mut T,
        reductions: &mut Vec<Reduction>,
    ) -> Result<DueSets, T::Error> {
        self.optimizers.retain(|id| machine.optimizers.contains_key(id));
        let (due, accumulating) = self.count(machine);
        for &id in self.computed.iter().filter(|_| !accumulating.is_empty()) {
            if machine.owner(id).is_some_and(|owner| accumulating.contains(&owner)) {
                machine.gradient(id).keep_local();
            }
        }
        machine.is_accumulating = false;
        machine.note_local_versions(tensors)?;
        if !due.is_empty() {
            self.ready.push(std::mem::take(&mut self.latest));
            self.send(machine, tensors, reductions)?;
        }
        Ok(due)
    }

    /// Also returns the optimizers that need more passes before they send anything.
    fn count(&self, machine: &mut Machine) -> (DueSets, Vec<OptimizerId>) {
        let (mut due, mut accumulating) = (DueSets::default(), Vec::new());
        // A model whose optimizers are all gone is this rank's own again. Otherwise an optimizer that is
        // gone counts like any other, because another rank may have kept it.
        if self.optimizers.iter().all(|id| machine.optimizers[id].is_gone) {
            return (due, accumulating);
        }
        let mut reached = BTreeSet::new();
        for &id in &self.optimizers {
            let set = machine.optimizers[&id].settings.set;
            if reached.insert(set) {
                machine.set(set).passes += 1;
            }
            match (machine.count_pass(id), machine.has_peers(&machine.optimizers[&id])) {
                (_, false) => {}
                (false, true) => accumulating.push(id),
                (true, true) => {
                    due.optimizers.entry(set).or_default().push(id);
                    due.announced |= machine.sets[&set].members.map_or(0, |it| bit_of(it.number));
                }
            }
        }
        (due, accumulating)
    }

    /// The gradients that become ready to send with this one: none, itself, or its group.
    fn ready_with<T: Tensors>(
        &self,
        machine: &Machine,
        gradient: GradientId,
        tensors: &mut T,
    ) -> Result<Together, T::Error> {
        let owner = machine.owner_state(gradient);
        let is_last_pass = owner.passes + 1 >= owner.settings.passes_per_step;
        if !is_last_pass || owner.is_gone || !machine.has_peers(owner) {
            return Ok(Together::new());
        }
        let Some(group) = owner.groups.get(&gradient) else { return Ok(smallvec![gradient]) };
        // A group's first parameter is usually the last to come, so this loop mostly stops at once.
        for &member in group.iter() {
            if !self.computed.contains(&member) && !tensors.is_frozen(member)? {
                return Ok(Together::new());
            }
        }
        Ok(group.iter().copied().filter(|member| self.computed.contains(member)).collect())
    }
}

/// Sends gradients during the backward pass, if that needs no agreement.
fn send_early<T: Tensors>(
    machine: &mut Machine,
    gradients: Together,
    tensors: &mut T,
) -> Result<Option<Reduction>, T::Error> {
    let Some(owner) = gradients.first().and_then(|&first| machine.owner(first)) else {
        return Ok(None);
    };
    let set = machine.optimizers[&owner].settings.set;
    if machine.sets[&set].is_in_rounds {
        return Ok(None);
    }
    for &id in &gradients {
        if machine.sets[&set].matching.number(id).is_none() {
            return Ok(None);
        }
        let gradient = &machine.gradients[&id];
        if !gradient.is_pending || gradient.comes_in_parts || gradient.flight.is_some() {
            return Ok(None);
        }
        let layout = tensors.look(id)?.map(|view| machine.wanted_layout(id, view.layout));
        if layout != Some(Layout::Dense) {
            return Ok(None);
        }
    }
    Ok(Some(machine.begin_flight(set, gradients, Layout::Dense)))
}

/// The process sets that a backward pass visits at its end, in the order of their numbers.
///
/// A rank's pass may not have reached the parameters of a set at all, such as an expert that got no input.
/// The rank then hears of that set from the others, in its status round on an earlier set.
#[derive(Default)]
pub struct DueSets {
    optimizers: BTreeMap<SetId, Vec<OptimizerId>>,
    announced: u64,
    /// The sets with lower numbers have been visited.
    next_number: usize,
}

impl DueSets {
    /// Whether the pass needs no other rank.
    pub fn is_empty(&self) -> bool {
        self.optimizers.is_empty()
    }

    /// The status rounds on the next set. `previous` is the one that this has last returned, now done.
    pub fn next(
        &mut self,
        machine: &Machine,
        previous: Option<&Synchronization>,
    ) -> Option<Synchronization> {
        self.announced |= previous.map_or(0, Synchronization::later_sets);
        let usable = machine.sets.iter().filter_map(|(&id, set)| Some((set.members?.number, id)));
        let is_due = |&(number, id): &(usize, SetId)| {
            let is_announced = self.announced & bit_of(number) != 0;
            number >= self.next_number && (is_announced || self.optimizers.contains_key(&id))
        };
        let (number, id) = usable.filter(is_due).min()?;
        self.next_number = number + 1;
        let optimizers = self.optimizers.remove(&id).unwrap_or_default();
        Some(Synchronization::of_pass(id, optimizers, self.announced))
    }
}

/// The first set needs no bit, because no set comes before it. Sets from number 64 on have none.
fn bit_of(number: usize) -> u64 {
    if (1..64).contains(&number) { 1 << number } else { 0 }
}
